// What this CPU and its operating system can run, whatever was compiled.
#pragma once

namespace qtool {

struct CpuFeatures {
  bool avx2;  // with FMA
};

CpuFeatures detect_cpu();

// Tells the core that this thread is only waiting.
void relax_cpu();

}  // namespace qtool
