// AVX-512 without VNNI.
#include <immintrin.h>

#include "drivers/prelude.h"

namespace qtool {
namespace {

#include "avx512.h"

// What drivers/multiply_pairs.h needs besides. Words are lanes of int16.
QTOOL_INLINE I add_words(I a, I b) { return _mm512_add_epi16(a, b); }
QTOOL_INLINE I sub_words(I a, I b) { return _mm512_sub_epi16(a, b); }
QTOOL_INLINE I byte_pair_dot(I codes, I weights) { return _mm512_maddubs_epi16(codes, weights); }
QTOOL_INLINE I even_unsigned(I x) { return _mm512_and_si512(x, _mm512_set1_epi16(0xFF)); }
QTOOL_INLINE I odd_unsigned(I x) { return _mm512_srli_epi16(x, 8); }
QTOOL_INLINE I odd_signed(I x) { return _mm512_srai_epi16(x, 8); }
template <int Bits>
QTOOL_INLINE I shift_words(I x) {
  return _mm512_slli_epi16(x, Bits);
}
template <int Bits>
QTOOL_INLINE I shift_left(I x) {
  return _mm512_slli_epi32(x, Bits);
}
template <int Bits>
QTOOL_INLINE I shift_right(I x) {
  return _mm512_srai_epi32(x, Bits);
}

#include "drivers/common.h"

// A panel of 64 columns would waste half its work on the narrow layers of mobile networks.
constexpr size_t kTileRows = 8, kPanelColumns = 32;
// A second vector of columns would need 16 sums and 16 vectors of nibbles.
constexpr size_t kBlockPanelColumns = 32, kBlockTileRows = 8, kBlockTileVectors = 1;

#include "pairs_unit.h"

#include "drivers/multiply_pairs.h"

#include "drivers/all.h"

}  // namespace

extern const Isa kAvx512 = kDrivers;

}  // namespace qtool
