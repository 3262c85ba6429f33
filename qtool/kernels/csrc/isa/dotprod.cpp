// NEON with the dot-product extension.
#include <arm_neon.h>

#include "drivers/prelude.h"

namespace qtool {
namespace {

#include "neon.h"

#include "drivers/common.h"

// 20 sums, 5 vectors of codes and 4 of weights fit the 32 registers.
constexpr size_t kTileRows = 5, kPanelColumns = 16, kStep = 4;
constexpr bool kSignedInput = true;
constexpr size_t kAcross = kPanelColumns / kLanes;

// One of a unit's four steps.
template <int Step, size_t N>
QTOOL_INLINE void add_step(I (&sums)[N][kAcross], const int8x16_t (&codes)[N],
                           const int8_t* weights) {
  QTOOL_UNROLL
  for (size_t j = 0; j < kAcross; ++j) {
    const int8x16_t w = vld1q_s8(weights + (Step * kPanelColumns + j * kLanes) * kStep);
    QTOOL_UNROLL
    for (size_t r = 0; r < N; ++r) sums[r][j] = vdotq_laneq_s32(sums[r][j], w, codes[r], Step);
  }
}

template <size_t N>
QTOOL_NOINLINE void tile(const uint8_t* rows, ptrdiff_t stride, const int8_t* weights, size_t depth,
                         const int32_t* start, int32_t* out, uintptr_t ahead, size_t pace) {
  I sums[N][kAcross];
  clear(sums);
  for (size_t k = 0; k < depth; k += kUnit, weights += kUnit * kPanelColumns) {
    prefetch(ahead + k * pace);
    int8x16_t codes[N];
    QTOOL_UNROLL
    for (size_t r = 0; r < N; ++r) {
      codes[r] = vreinterpretq_s8_u8(vld1q_u8(rows + ptrdiff_t(r) * stride + k));
    }
    add_step<0>(sums, codes, weights);
    add_step<1>(sums, codes, weights);
    add_step<2>(sums, codes, weights);
    add_step<3>(sums, codes, weights);
  }
  QTOOL_UNROLL
  for (size_t r = 0; r < N; ++r) {
    QTOOL_UNROLL
    for (size_t j = 0; j < kAcross; ++j) {
      store(out + r * kStrip + j * kLanes, add_int(sums[r][j], load(start + j * kLanes)));
    }
  }
}

// 16 sums and a unit's 8 vectors of weights fit the 32 registers.
constexpr size_t kBlockPanelColumns = 16, kBlockTileRows = 8, kBlockTileVectors = 2;
using Sums = I;
constexpr int kByteOffset = 128;

template <int Bits>
QTOOL_INLINE Sums add_unit_dot(Sums sums, const I (&quads)[4], const int8_t* x) {
  const int8x16_t codes = vld1q_s8(x);
  sums = vdotq_laneq_s32(sums, signed_weights<Bits>(quads[0]), codes, 0);
  sums = vdotq_laneq_s32(sums, signed_weights<Bits>(quads[1]), codes, 1);
  sums = vdotq_laneq_s32(sums, signed_weights<Bits>(quads[2]), codes, 2);
  return vdotq_laneq_s32(sums, signed_weights<Bits>(quads[3]), codes, 3);
}

#include "drivers/multiply_direct.h"

#include "drivers/all.h"

}  // namespace

extern const Isa kDotprod = kDrivers;

}  // namespace qtool
