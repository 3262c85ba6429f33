// The GEMM's own instructions in a loop that touches no memory; kernel_speed.py builds and loads
// it. GCC or Clang on x86-64 only: empty asm statements keep the work from being optimised away.
#include <immintrin.h>

#ifdef __AVX512BW__
#define OP(name) _mm512_##name
using Vector = __m512i;
#else
#define OP(name) _mm256_##name
using Vector = __m256i;
#endif

#define KEEP(x) asm volatile("" : "+v"(x))
#define TWELVE(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11)
#define DECLARE(i) Vector sum##i = x;
#define LOOP(name, STEP)                         \
  extern "C" long long name(long long rounds) {  \
    Vector x = OP(set1_epi16)(1), w = x;         \
    TWELVE(DECLARE)                              \
    for (long long i = 0; i < rounds; ++i) {     \
      TWELVE(STEP) TWELVE(STEP)                  \
    }                                            \
    return rounds * 24 * (long long)sizeof x;    \
  }
#define STEP(i, expression) KEEP(x); sum##i = expression; KEEP(sum##i);

#if defined(__AVX512VNNI__)
#define WIDENING(i) STEP(i, OP(dpbusd_epi32)(sum##i, x, w))
#elif defined(__AVXVNNI__)
#define WIDENING(i) STEP(i, OP(dpbusd_avx_epi32)(sum##i, x, w))
#else
#define WIDENING(i) STEP(i, OP(add_epi32)(sum##i, OP(madd_epi16)(OP(maddubs_epi16)(x, w), w)))
#define WRAPPING(i) STEP(i, OP(add_epi16)(sum##i, OP(maddubs_epi16)(x, w)))
LOOP(int16_sums, WRAPPING)
#endif
LOOP(int32_sums, WIDENING)
