// AVX2 with FMA.
#include <immintrin.h>

#include "drivers/prelude.h"

namespace qtool {
namespace {

#include "avx2.h"

// Lanes of int16. Given __m256i, GCC carries each accumulator round the loop in two registers.
#if defined(__GNUC__) && !defined(__clang__)
using Words = __v16hu;
#else
using Words = __m256i;
#endif

QTOOL_INLINE I as_ints(Words x) { return I(x); }
QTOOL_INLINE Words add_words(Words a, Words b) { return Words(_mm256_add_epi16(I(a), I(b))); }
QTOOL_INLINE Words sub_words(I a, I b) { return Words(_mm256_sub_epi16(a, b)); }
QTOOL_INLINE Words byte_pair_dot(I codes, I w) { return Words(_mm256_maddubs_epi16(codes, w)); }
QTOOL_INLINE I even_unsigned(I x) { return _mm256_and_si256(x, _mm256_set1_epi16(0xFF)); }
QTOOL_INLINE I odd_unsigned(I x) { return _mm256_srli_epi16(x, 8); }
QTOOL_INLINE I odd_signed(I x) { return _mm256_srai_epi16(x, 8); }
QTOOL_INLINE I even_signed(I x) { return odd_signed(_mm256_slli_epi16(x, 8)); }

#include "drivers/common.h"

constexpr size_t kTileRows = 6, kPanelColumns = 16;

#include "drivers/multiply_pairs.h"

#include "drivers/all.h"

}  // namespace

extern const Isa kAvx2 = kDrivers;

}  // namespace qtool
