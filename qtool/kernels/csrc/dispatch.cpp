#include "dispatch.h"

#include "cpu.h"

namespace qtool {

extern const Isa kScalar, kAvx2;

std::vector<Path> compiled_paths() {
  [[maybe_unused]] const CpuFeatures cpu = detect_cpu();
  return {
      {"scalar", &kScalar, true},
#ifdef QTOOL_HAS_AVX2
      {"avx2", &kAvx2, cpu.avx2},
#endif
  };
}

}  // namespace qtool
