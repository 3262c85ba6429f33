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
                         const int32_t* start, int32_t* out) {
  I sums[N][kPanelColumns];
  clear(sums);
  for (size_t k = 0; k < depth; k += kStep, weights += kStep * kPanelColumns) {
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

#include "drivers/multiply_direct.h"

#include "drivers/all.h"

}  // namespace

extern const Isa kNeon = kDrivers;

}  // namespace qtool
