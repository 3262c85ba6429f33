// Activations and row sums. reference/floats.py does the same operations in the same order.

constexpr float kLog2E = 1.442695f;
constexpr float kExp2[] = {0.0013264742f, 0.009671518f, 0.055507336f, 0.24022242f, 0.693147f, 1.f};
constexpr float kGeluReach = 6.f;
constexpr float kGeluTail[2][9] = {
    {-2.0502493e-06f, 3.0066187e-05f, -0.00014245612f, -0.0002409171f, 0.00719629f, -0.052585013f,
     -0.45918068f, -1.151108f, -1.f},
    {-2.8044999e-05f, 0.00045315147f, -0.0024686866f, 0.0037688282f, 0.0038973002f, -0.049483806f,
     -0.45972136f, -1.1510626f, -1.f},
};

template <size_t N>
QTOOL_INLINE Block polynomial(const Block& x, const float (&coefficients)[N]) {
  Block y = all(coefficients[0]);
  QTOOL_UNROLL
  for (size_t i = 1; i < N; ++i) y = fused(y, x, all(coefficients[i]));
  return y;
}

// For -125 <= x <= 0.
QTOOL_INLINE Block two_to_the(const Block& x) {
  const Block magic = all(kRounder + 127.f), shifted = x + magic;
  return polynomial(x - (shifted - magic), kExp2) * low_bits_as_exponent(shifted);
}

QTOOL_INLINE Block gelu(const Block& x, Gelu kind) {
  const Block reach = at_most(magnitude(x), all(kGeluReach));
  const Block tail = two_to_the(polynomial(reach, kGeluTail[kind == Gelu::tanh]));
  return fused(all(-0.f) - reach, tail, zero_below(x, 0.f, x));
}

QTOOL_INLINE Block sigmoid(const Block& x) {
  const Block power = magnitude(x) * all(-kLog2E);
  const Block tail = zero_below(power, -125.f, two_to_the(power));
  return at_least(tail, zero_below(x, 0.f, all(1.f))) / (tail + all(1.f));
}

// Rows in scratch are padded to a multiple of this.
constexpr size_t kSumLanes = 32;
constexpr size_t kRowPadding = greater(kSumLanes, kBlock);

// Thirty-two running sums whatever the vector width, then folded in halves. Padding must be zero.
template <bool Squares>
QTOOL_INLINE float row_sum(const float* row, size_t count) {
  F sums[kSumLanes / kLanes];
  QTOOL_UNROLL
  for (size_t i = 0; i < kSumLanes / kLanes; ++i) sums[i] = splat(0.f);
  for (size_t c = 0; c < count; c += kSumLanes) {
    QTOOL_UNROLL
    for (size_t i = 0; i < kSumLanes / kLanes; ++i) {
      const F x = load(row + c + i * kLanes);
      sums[i] = Squares ? fused(x, x, sums[i]) : add(x, sums[i]);
    }
  }
  QTOOL_UNROLL
  for (size_t half = kSumLanes / kLanes / 2; half > 0; half /= 2) {
    QTOOL_UNROLL
    for (size_t i = 0; i < half; ++i) sums[i] = add(sums[i], sums[i + half]);
  }
  return fold_sum(sums[0]);
}

// Fills a row's padding. The row must have room for kRowPadding more.
QTOOL_INLINE void pad_row(float* row, size_t count, float value) {
  if (count % kRowPadding == 0) return;
  for (size_t i = 0; i < kRowPadding; i += kBlock) put(row + count + i, all(value));
}

QTOOL_INLINE float largest(const Block& x) {
  return fold_max(at_least(at_least(x.v[0], x.v[1]), at_least(x.v[2], x.v[3])));
}

// Replaces each of some scratch rows by exp(x - max), and gives their sums. The rows go through
// each stage together, so that one need not wait for its own last result.
QTOOL_INLINE void exponentiate(float* rows, size_t stride, size_t height, size_t count,
                               float* totals) {
  for (size_t r = 0; r < height; ++r) pad_row(rows + r * stride, count, -HUGE_VALF);
  for (size_t r = 0; r < height; ++r) {
    Block most = all(-FLT_MAX);
    for (size_t c = 0; c < count; c += kBlock) most = at_least(block_at(rows + r * stride + c), most);
    totals[r] = largest(most);
  }
  for (size_t r = 0; r < height; ++r) {
    float* row = rows + r * stride;
    const Block top = all(totals[r]);
    for (size_t c = 0; c < round_up(count, kSumLanes); c += kBlock) {
      const Block x = (block_at(row + c) - top) * all(kLog2E);
      put(row + c, zero_below(x, -125.f, two_to_the(x)));
    }
  }
  for (size_t r = 0; r < height; ++r) totals[r] = row_sum<false>(rows + r * stride, count);
}

QTOOL_INLINE float exponentiate(float* row, size_t count) {
  float total;
  exponentiate(row, 0, 1, count, &total);
  return total;
}
