// NEON with the int8 matrix-multiply extension.
#include <arm_neon.h>

#include "drivers/prelude.h"

namespace qtool {
namespace {

#include "neon.h"

#include "drivers/common.h"

// 24 sums, 3 vectors of codes and the weights in passing fit the 32 registers.
constexpr size_t kTileRows = 6, kPanelColumns = 16, kStep = 8;
constexpr bool kSignedInput = false;

// A vector of sums is two rows by two columns. An odd last row is paired with itself.
template <size_t N>
QTOOL_NOINLINE void tile(const uint8_t* rows, ptrdiff_t stride, const int8_t* weights, size_t depth,
                         const int32_t* start, int32_t* out, uintptr_t ahead, size_t pace) {
  constexpr size_t kDown = (N + 1) / 2, kAcross = kPanelColumns / 2;
  I sums[kDown][kAcross];
  clear(sums);
  for (size_t k = 0; k < depth; k += kStep, weights += kStep * kPanelColumns) {
    prefetch(ahead + k * pace);
    uint8x16_t codes[kDown];
    QTOOL_UNROLL
    for (size_t i = 0; i < kDown; ++i) {
      const uint8_t* upper = rows + ptrdiff_t(2 * i) * stride + k;
      codes[i] = vcombine_u8(vld1_u8(upper), vld1_u8(2 * i + 1 < N ? upper + stride : upper));
    }
    QTOOL_UNROLL
    for (size_t j = 0; j < kAcross; ++j) {
      const int8x16_t w = vld1q_s8(weights + j * 2 * kStep);
      QTOOL_UNROLL
      for (size_t i = 0; i < kDown; ++i) sums[i][j] = vusmmlaq_s32(sums[i][j], codes[i], w);
    }
  }
  QTOOL_UNROLL
  for (size_t r = 0; r < N; ++r) {
    QTOOL_UNROLL
    for (size_t j = 0; j < kAcross; j += 2) {
      const int64x2_t left = vreinterpretq_s64_s32(sums[r / 2][j]);
      const int64x2_t right = vreinterpretq_s64_s32(sums[r / 2][j + 1]);
      const I row =
          vreinterpretq_s32_s64(r % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
      store(out + r * kStrip + 2 * j, add_int(row, load(start + 2 * j)));
    }
  }
}

// 16 sums and a unit's 8 vectors of weights fit the 32 registers.
constexpr size_t kBlockPanelColumns = 16, kBlockTileRows = 8, kBlockTileVectors = 2;
using Sums = I;
constexpr int kByteOffset = 0;

template <int Bits>
QTOOL_INLINE Sums add_unit_dot(Sums sums, const I (&quads)[4], const int8_t* x) {
  const int8x16_t codes = vld1q_s8(x);
  sums = vusdotq_laneq_s32(sums, vreinterpretq_u8_s32(quads[0]), codes, 0);
  sums = vusdotq_laneq_s32(sums, vreinterpretq_u8_s32(quads[1]), codes, 1);
  sums = vusdotq_laneq_s32(sums, vreinterpretq_u8_s32(quads[2]), codes, 2);
  return vusdotq_laneq_s32(sums, vreinterpretq_u8_s32(quads[3]), codes, 3);
}

#include "drivers/multiply_direct.h"

#include "drivers/all.h"

}  // namespace

extern const Isa kI8mm = kDrivers;

}  // namespace qtool
