// AVX2 with FMA.
#include <immintrin.h>

#include "drivers/prelude.h"

namespace qtool {
namespace {

#include "avx2.h"

// What drivers/multiply_pairs.h needs besides. Words are lanes of int16.
QTOOL_INLINE I add_words(I a, I b) { return _mm256_add_epi16(a, b); }
QTOOL_INLINE I sub_words(I a, I b) { return _mm256_sub_epi16(a, b); }
QTOOL_INLINE I byte_pair_dot(I codes, I weights) { return _mm256_maddubs_epi16(codes, weights); }
QTOOL_INLINE I even_unsigned(I x) { return _mm256_and_si256(x, _mm256_set1_epi16(0xFF)); }
QTOOL_INLINE I odd_unsigned(I x) { return _mm256_srli_epi16(x, 8); }
QTOOL_INLINE I odd_signed(I x) { return _mm256_srai_epi16(x, 8); }
template <int Bits>
QTOOL_INLINE I shift_words(I x) {
  return _mm256_slli_epi16(x, Bits);
}
template <int Bits>
QTOOL_INLINE I shift_left(I x) {
  return _mm256_slli_epi32(x, Bits);
}
template <int Bits>
QTOOL_INLINE I shift_right(I x) {
  return _mm256_srai_epi32(x, Bits);
}

#include "drivers/common.h"

constexpr size_t kTileRows = 6, kPanelColumns = 16;
// 4 sums and the 8 vectors of a unit's nibbles fit the 16 registers.
constexpr size_t kBlockPanelColumns = 16, kBlockTileRows = 4, kBlockTileVectors = 1;

#include "pairs_unit.h"

#include "drivers/multiply_pairs.h"

#include "drivers/all.h"

}  // namespace

extern const Isa kAvx2 = kDrivers;

}  // namespace qtool
