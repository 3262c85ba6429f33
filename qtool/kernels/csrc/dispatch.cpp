#include "dispatch.h"

#include "cpu.h"

namespace qtool {

extern const Isa kScalar, kAvx2, kAvx512, kAvxVnni, kAvx512Vnni, kNeon, kDotprod, kI8mm;

std::vector<Path> compiled_paths() {
  [[maybe_unused]] const CpuFeatures cpu = detect_cpu();
  return {
      {"scalar", &kScalar, true},
#ifdef QTOOL_HAS_AVX2
      {"avx2", &kAvx2, cpu.avx2},
#endif
#ifdef QTOOL_HAS_AVX512
      {"avx512", &kAvx512, cpu.avx512},
#endif
#ifdef QTOOL_HAS_AVXVNNI
      {"avxvnni", &kAvxVnni, cpu.avxvnni},
#endif
#ifdef QTOOL_HAS_AVX512VNNI
      {"avx512vnni", &kAvx512Vnni, cpu.avx512vnni},
#endif
#ifdef QTOOL_HAS_NEON
      {"neon", &kNeon, cpu.neon},
#endif
#ifdef QTOOL_HAS_DOTPROD
      {"dotprod", &kDotprod, cpu.dotprod},
#endif
#ifdef QTOOL_HAS_I8MM
      {"i8mm", &kI8mm, cpu.i8mm},
#endif
  };
}

}  // namespace qtool
