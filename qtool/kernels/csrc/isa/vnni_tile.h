// The tile of both VNNI paths. add_quad_dot adds four uint8 x int8 products to each lane.

constexpr size_t kStep = 4;
constexpr bool kSignedInput = false;

template <size_t N>
QTOOL_NOINLINE void tile(const uint8_t* rows, ptrdiff_t stride, const int8_t* weights, size_t depth,
                         const int32_t* start, int32_t* out, uintptr_t ahead, size_t pace) {
  constexpr size_t kVectors = kPanelColumns / kLanes;
  // A short tile splits its depth over two sets of sums, to hide the instruction's latency.
  constexpr size_t kSets = 2 * N <= kTileRows ? 2 : 1;
  Sums sums[kSets][N * kVectors] = {};
  QTOOL_UNROLL
  for (size_t i = 0; i < N * kVectors; ++i) sums[0][i] = Sums(load(start + i % kVectors * kLanes));
  for (size_t k = 0; k < depth; k += kSets * kStep) {
    prefetch(ahead + k * pace);
    QTOOL_UNROLL
    for (size_t set = 0; set < kSets; ++set, weights += kStep * kPanelColumns) {
      QTOOL_UNROLL
      for (size_t i = 0; i < N * kVectors; ++i) {
        int32_t codes;
        memcpy(&codes, rows + ptrdiff_t(i / kVectors) * stride + k + set * kStep, 4);
        const I w = load(reinterpret_cast<const int32_t*>(weights) + i % kVectors * kLanes);
        sums[set][i] = add_quad_dot(sums[set][i], splat_int(codes), w);
      }
    }
  }
  QTOOL_UNROLL
  for (size_t i = 0; i < N * kVectors; ++i) {
    const size_t column = i % kVectors * kLanes;
    I total = I(sums[0][i]);
    QTOOL_UNROLL
    for (size_t set = 1; set < kSets; ++set) total = add_int(total, I(sums[set][i]));
    store(out + i / kVectors * kStrip + column, total);
  }
}

constexpr int kByteOffset = 0;

template <int Bits>
QTOOL_INLINE Sums add_unit_dot(Sums sums, const I (&quads)[4], const int8_t* x) {
  QTOOL_UNROLL
  for (size_t i = 0; i < 4; ++i) {
    int32_t codes;
    memcpy(&codes, x + 4 * i, 4);
    sums = add_quad_dot(sums, quads[i], splat_int(codes));
  }
  return sums;
}
