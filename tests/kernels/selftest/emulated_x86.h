// AVX-512 and VNNI on AVX2. Most 512-bit instructions are their 256-bit form on each half.
// Declared in the kernels' namespace, these names hide the compiler's own.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#undef _mm512_cmp_ps_mask
#undef _mm512_extractf32x8_ps
#undef _mm512_slli_epi16
#undef _mm512_slli_epi32
#undef _mm512_srai_epi16
#undef _mm512_srai_epi32
#undef _mm512_srli_epi16

namespace qtool {

struct __m512 {
  __m256 low, high;
};
struct __m512i {
  __m256i low, high;
};
using __v16si = __m512i;

#define SPLAT(Result, name, Scalar) \
  inline Result _mm512_##name(Scalar x) { return {_mm256_##name(x), _mm256_##name(x)}; }
#define UNARY(Result, name, Source) \
  inline Result _mm512_##name(Source x) { return {_mm256_##name(x.low), _mm256_##name(x.high)}; }
#define SHIFT(name)                                             \
  inline __m512i _mm512_##name(__m512i x, int n) {              \
    return {_mm256_##name(x.low, n), _mm256_##name(x.high, n)}; \
  }
#define BINARY_AS(Vector, name, narrow)                                    \
  inline Vector _mm512_##name(Vector a, Vector b) {                        \
    return {_mm256_##narrow(a.low, b.low), _mm256_##narrow(a.high, b.high)}; \
  }
#define FLOATS(name) BINARY_AS(__m512, name, name)
#define INTS(name) BINARY_AS(__m512i, name, name)

SPLAT(__m512, set1_ps, float)
SPLAT(__m512i, set1_epi8, char)
SPLAT(__m512i, set1_epi16, short)
SPLAT(__m512i, set1_epi32, int)
UNARY(__m512, cvtepi32_ps, __m512i)
UNARY(__m512i, cvtps_epi32, __m512)
UNARY(__m512i, abs_epi8, __m512i)
SHIFT(slli_epi16) SHIFT(slli_epi32) SHIFT(srai_epi16) SHIFT(srai_epi32) SHIFT(srli_epi16)
FLOATS(add_ps) FLOATS(sub_ps) FLOATS(mul_ps) FLOATS(div_ps)
FLOATS(min_ps) FLOATS(max_ps) FLOATS(andnot_ps)
INTS(add_epi16) INTS(adds_epi16) INTS(sub_epi16) INTS(add_epi32) INTS(sub_epi32)
INTS(mullo_epi32) INTS(madd_epi16) INTS(maddubs_epi16) INTS(min_epu8) INTS(max_epu8)
INTS(packs_epi32) INTS(packus_epi16) INTS(unpacklo_epi8) INTS(unpackhi_epi8)
BINARY_AS(__m512i, and_si512, and_si256)
BINARY_AS(__m512i, xor_si512, xor_si256)

#undef SPLAT
#undef UNARY
#undef SHIFT
#undef BINARY_AS
#undef FLOATS
#undef INTS

template <class To>
To bytes_at(const void* p) {
  To result;
  std::memcpy(&result, p, sizeof result);
  return result;
}

inline __m512 _mm512_loadu_ps(const void* p) { return bytes_at<__m512>(p); }
inline __m512i _mm512_loadu_si512(const void* p) { return bytes_at<__m512i>(p); }
inline void _mm512_storeu_ps(void* p, __m512 x) { std::memcpy(p, &x, sizeof x); }
inline void _mm512_storeu_si512(void* p, __m512i x) { std::memcpy(p, &x, sizeof x); }
inline __m512 _mm512_castsi512_ps(__m512i x) { return bytes_at<__m512>(&x); }
inline __m512i _mm512_castps_si512(__m512 x) { return bytes_at<__m512i>(&x); }
inline __m256 _mm512_castps512_ps256(__m512 x) { return x.low; }
inline __m256 _mm512_extractf32x8_ps(__m512 x, int half) { return half ? x.high : x.low; }

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

inline __m512i _mm512_cvtepu8_epi32(__m128i x) {
  return {_mm256_cvtepu8_epi32(x), _mm256_cvtepu8_epi32(_mm_srli_si128(x, 8))};
}

inline __m512 _mm512_cvtph_ps(__m256i x) {
  const __m128i low = _mm256_castsi256_si128(x), high = _mm256_extracti128_si256(x, 1);
  return {_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)};
}

inline __m512i _mm512_permutexvar_epi32(__m512i order, __m512i x) {
  const int* lanes = reinterpret_cast<const int*>(&x);
  const __m512i index = _mm512_and_si512(order, _mm512_set1_epi32(15));
  return {_mm256_i32gather_epi32(lanes, index.low, 4), _mm256_i32gather_epi32(lanes, index.high, 4)};
}

// A mask is kept as lanes of all ones or all zeros.
template <int Predicate>
__m512 compare(__m512 a, __m512 b) {
  return {_mm256_cmp_ps(a.low, b.low, Predicate), _mm256_cmp_ps(a.high, b.high, Predicate)};
}
#define _mm512_cmp_ps_mask(a, b, predicate) compare<predicate>(a, b)

inline __m512 _mm512_maskz_mov_ps(__m512 mask, __m512 x) {
  return {_mm256_and_ps(mask.low, x.low), _mm256_and_ps(mask.high, x.high)};
}

inline __m256i _mm256_dpbusd_avx_epi32(__m256i sums, __m256i codes, __m256i weights) {
  const __m256i even = _mm256_madd_epi16(_mm256_and_si256(codes, _mm256_set1_epi16(0xFF)),
                                         _mm256_srai_epi16(_mm256_slli_epi16(weights, 8), 8));
  const __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(codes, 8), _mm256_srai_epi16(weights, 8));
  return _mm256_add_epi32(sums, _mm256_add_epi32(even, odd));
}

inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i codes, __m512i weights) {
  return {qtool::_mm256_dpbusd_avx_epi32(sums.low, codes.low, weights.low),
          qtool::_mm256_dpbusd_avx_epi32(sums.high, codes.high, weights.high)};
}

inline __m256i _mm256_dpwssd_avx_epi32(__m256i sums, __m256i a, __m256i b) {
  return _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
}

inline __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  return _mm512_add_epi32(sums, _mm512_madd_epi16(a, b));
}

}  // namespace qtool
