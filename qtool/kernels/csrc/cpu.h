// What this CPU and its operating system can run, whatever was compiled.
#pragma once

namespace qtool {

struct CpuFeatures {
  bool avx2;    // with FMA
  bool avx512;  // F, CD, BW, DQ and VL
  bool avxvnni, avx512vnni;
  bool neon, dotprod, i8mm;
};

CpuFeatures detect_cpu();

// Tells the core that this thread is only waiting.
void relax_cpu();

}  // namespace qtool
