// add_unit_dot for x86 without VNNI. A nibble times a code is so small that vpmaddubsw cannot
// saturate and a whole unit fits int16. Weights of 8 bits are multiplied as two nibbles.

using Sums = I;
constexpr int kByteOffset = 0;

template <int Bits>
QTOOL_INLINE Sums add_unit_dot(Sums sums, const I (&quads)[4], const int8_t* x) {
  I low = splat_int(0), high = low;
  QTOOL_UNROLL
  for (size_t i = 0; i < 4; ++i) {
    int32_t four;
    memcpy(&four, x + 4 * i, 4);
    const I codes = splat_int(four);
    low = add_words(low, byte_pair_dot(Bits == 4 ? quads[i] : low_nibbles(quads[i]), codes));
    if constexpr (Bits == 8) high = add_words(high, byte_pair_dot(high_nibbles(quads[i]), codes));
  }
  sums = add_int(sums, pair_dot(low, splat_int(0x00010001)));
  return Bits == 4 ? sums : add_int(sums, pair_dot(high, splat_int(0x00100010)));
}
