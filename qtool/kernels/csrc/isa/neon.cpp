// NEON, which every 64-bit Arm CPU has.
#include <arm_neon.h>

#include "drivers/prelude.h"

namespace qtool {
namespace {

#include "neon.h"

#include "drivers/common.h"

constexpr size_t kTileRows = 4, kPanelColumns = 4, kStep = 8;
constexpr bool kSignedInput = true;

// Each result has a vector of partial sums. One product fits int16; two might not.
template <size_t N>
QTOOL_NOINLINE void tile(const uint8_t* rows, ptrdiff_t stride, const int8_t* weights, size_t depth,
                         const int32_t* start, int32_t* out, uintptr_t ahead, size_t pace) {
  I sums[N][kPanelColumns];
  clear(sums);
  for (size_t k = 0; k < depth; k += kStep, weights += kStep * kPanelColumns) {
    prefetch(ahead + k * pace);
    QTOOL_UNROLL
    for (size_t r = 0; r < N; ++r) {
      const int8x8_t codes = vreinterpret_s8_u8(vld1_u8(rows + ptrdiff_t(r) * stride + k));
      QTOOL_UNROLL
      for (size_t c = 0; c < kPanelColumns; ++c) {
        sums[r][c] = vpadalq_s16(sums[r][c], vmull_s8(codes, vld1_s8(weights + c * kStep)));
      }
    }
  }
  QTOOL_UNROLL
  for (size_t r = 0; r < N; ++r) {
    const I low = vpaddq_s32(sums[r][0], sums[r][1]), high = vpaddq_s32(sums[r][2], sums[r][3]);
    store(out + r * kStrip, add_int(load(start), vpaddq_s32(low, high)));
  }
}

// 8 sums and a unit's 8 vectors of weights leave registers for the products.
constexpr size_t kBlockPanelColumns = 16, kBlockTileRows = 4, kBlockTileVectors = 2;
using Sums = I;
constexpr int kByteOffset = 128;

// No code is -128, so two products fit int16.
template <int Bits>
QTOOL_INLINE Sums add_unit_dot(Sums sums, const I (&quads)[4], const int8_t* x) {
  const int32x4_t fours = vreinterpretq_s32_s8(vld1q_s8(x));
  const int8x16_t codes[] = {vreinterpretq_s8_s32(vdupq_laneq_s32(fours, 0)),
                             vreinterpretq_s8_s32(vdupq_laneq_s32(fours, 1)),
                             vreinterpretq_s8_s32(vdupq_laneq_s32(fours, 2)),
                             vreinterpretq_s8_s32(vdupq_laneq_s32(fours, 3))};
  I low = splat_int(0), high = low;
  QTOOL_UNROLL
  for (size_t i = 0; i < 4; i += 2) {
    const int8x16_t a = signed_weights<Bits>(quads[i]), b = signed_weights<Bits>(quads[i + 1]);
    const int16x8_t first = vmull_s8(vget_low_s8(a), vget_low_s8(codes[i]));
    low = vpadalq_s16(low, vmlal_s8(first, vget_low_s8(b), vget_low_s8(codes[i + 1])));
    high = vpadalq_s16(high, vmlal_high_s8(vmull_high_s8(a, codes[i]), b, codes[i + 1]));
  }
  return add_int(sums, vpaddq_s32(low, high));
}

#include "drivers/multiply_direct.h"

#include "drivers/all.h"

}  // namespace

extern const Isa kNeon = kDrivers;

}  // namespace qtool
