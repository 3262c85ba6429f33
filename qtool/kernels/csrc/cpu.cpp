#include "cpu.h"

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#include <immintrin.h>
#ifdef _MSC_VER
#include <intrin.h>
#endif

namespace qtool {

CpuFeatures detect_cpu() {
  CpuFeatures features{};
#ifdef _MSC_VER
  int highest[4], basic[4], extended[4] = {};
  __cpuid(highest, 0);
  __cpuid(basic, 1);
  if (highest[0] >= 7) __cpuidex(extended, 7, 0);
  const bool os_saves_ymm = (basic[2] >> 27 & 1) && (_xgetbv(0) & 6) == 6;
  features.avx2 = os_saves_ymm && (basic[2] >> 12 & 1) && (extended[1] >> 5 & 1);
#else
  __builtin_cpu_init();
  features.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#endif
  return features;
}

void relax_cpu() { _mm_pause(); }

}  // namespace qtool

#else

namespace qtool {

CpuFeatures detect_cpu() { return {}; }

void relax_cpu() {}

}  // namespace qtool

#endif
