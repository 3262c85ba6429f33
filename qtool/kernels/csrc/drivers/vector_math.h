// Float arithmetic on blocks. reference/floats.py does the same operations in the same order.

struct Block {
  F v[4];
};

#define QTOOL_EACH(expression)                               \
  Block result;                                              \
  QTOOL_UNROLL                                               \
  for (size_t i = 0; i < 4; ++i) result.v[i] = (expression); \
  return result

QTOOL_INLINE Block all(float x) { QTOOL_EACH(splat(x)); }
QTOOL_INLINE Block operator+(const Block& a, const Block& b) { QTOOL_EACH(add(a.v[i], b.v[i])); }
QTOOL_INLINE Block operator-(const Block& a, const Block& b) { QTOOL_EACH(sub(a.v[i], b.v[i])); }
QTOOL_INLINE Block operator*(const Block& a, const Block& b) { QTOOL_EACH(mul(a.v[i], b.v[i])); }
QTOOL_INLINE Block operator/(const Block& a, const Block& b) { QTOOL_EACH(divide(a.v[i], b.v[i])); }
QTOOL_INLINE Block at_most(const Block& a, const Block& b) { QTOOL_EACH(at_most(a.v[i], b.v[i])); }
QTOOL_INLINE Block at_least(const Block& a, const Block& b) {
  QTOOL_EACH(at_least(a.v[i], b.v[i]));
}
QTOOL_INLINE Block fused(const Block& a, const Block& b, const Block& c) {
  QTOOL_EACH(fused(a.v[i], b.v[i], c.v[i]));
}
QTOOL_INLINE Block zero_below(const Block& x, float limit, const Block& value) {
  QTOOL_EACH(zero_below(x.v[i], splat(limit), value.v[i]));
}
QTOOL_INLINE Block magnitude(const Block& x) { QTOOL_EACH(magnitude(x.v[i])); }
QTOOL_INLINE Block low_bits_as_exponent(const Block& x) {
  QTOOL_EACH(low_bits_as_exponent(x.v[i]));
}

// Whole blocks, from scratch or from a vector with slack.
QTOOL_INLINE Block block_at(const float* p) { QTOOL_EACH(load(p + i * kLanes)); }
QTOOL_INLINE Block block_at(const int32_t* p) { QTOOL_EACH(to_float(load(p + i * kLanes))); }
QTOOL_INLINE Block block_at(const uint8_t* p, uint8_t flip) {
  QTOOL_EACH(to_float(exclusive_or(widen(p + i * kLanes), splat_int(flip))));
}
QTOOL_INLINE Block difference(const int32_t* a, const int32_t* b) {
  QTOOL_EACH(to_float(sub_int(load(a + i * kLanes), load(b + i * kLanes))));
}
QTOOL_INLINE void put(float* p, const Block& x) {
  QTOOL_UNROLL
  for (size_t i = 0; i < 4; ++i) store(p + i * kLanes, x.v[i]);
}

#undef QTOOL_EACH

// A tensor's last `left` elements may not fill a block: those go by way of a spare one.
template <class T>
QTOOL_INLINE const T* whole(const T* p, size_t left, T (&spare)[kBlock]) {
  if (left >= kBlock) return p;
  QTOOL_UNROLL
  for (size_t i = 0; i < sizeof spare / 4; i += kLanes) {
    store(reinterpret_cast<int32_t*>(spare) + i, splat_int(0));
  }
  copy_short(spare, p, left);
  return spare;
}

QTOOL_INLINE Block read(const float* p, size_t left) {
  float spare[kBlock];
  return block_at(whole(p, left, spare));
}

QTOOL_INLINE Block read(const uint8_t* p, size_t left, uint8_t flip) {
  alignas(4) uint8_t spare[kBlock];
  return block_at(whole(p, left, spare), flip);
}

QTOOL_INLINE void write(float* p, size_t left, const Block& x) {
  if (left >= kBlock) return put(p, x);
  float spare[kBlock];
  put(spare, x);
  copy_short(p, spare, left);
}

// Rounds to even, adds the zero point and clamps.
QTOOL_INLINE void write(uint8_t* p, size_t left, const Block& steps, const Narrower& narrower) {
  uint8_t spare[kBlock];
  narrower.store(left >= kBlock ? p : spare, steps.v[0], steps.v[1], steps.v[2], steps.v[3]);
  if (left < kBlock) copy_short(p, spare, left);
}

// rint below 2^22; larger numbers stay large.
QTOOL_INLINE Block rounded(const Block& x) { return x + all(12582912.f) - all(12582912.f); }

// Writes a float kernel's results as they are, or through a quantizer.
class RealWriter {
 public:
  RealWriter(const View& out, const Quantizer& quantizer)
      : codes_(out.type != Type::f32), quantizer_(quantizer), narrower_(quantizer.codes) {}

  QTOOL_INLINE void write_at(uint8_t* row, size_t column, size_t left, const Block& x,
                             size_t channel) const {
    if (!codes_) return write(reinterpret_cast<float*>(row) + column, left, x);
    const Quantizer& q = quantizer_;
    const size_t c = channel & q.mask;
    Block steps = (x + block_at(q.shift + c)) * block_at(q.multiplier + c) / block_at(q.scale + c);
    if (q.zero) steps = rounded(steps) + block_at(q.zero + c);
    write(row + column, left, steps, narrower_);
  }

 private:
  const bool codes_;
  const Quantizer quantizer_;
  const Narrower narrower_;
};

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
  const Block magic = all(12582912.f + 127.f), shifted = x + magic;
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

// Replaces a scratch row by exp(x - max) and returns its sum.
QTOOL_INLINE float exponentiate(float* row, size_t count) {
  pad_row(row, count, -HUGE_VALF);
  Block most = all(-FLT_MAX);
  for (size_t c = 0; c < count; c += kBlock) most = at_least(block_at(row + c), most);
  const float top = largest(most);
  for (size_t c = 0; c < round_up(count, kSumLanes); c += kBlock) {
    const Block x = (block_at(row + c) - all(top)) * all(kLog2E);
    put(row + c, zero_below(x, -125.f, two_to_the(x)));
  }
  return row_sum<false>(row, count);
}
