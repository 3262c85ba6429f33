// AVX-512 with VNNI.
#include <immintrin.h>

#include "drivers/prelude.h"

namespace qtool {
namespace {

#define QTOOL_VNNI
#include "avx512.h"

using Sums = Ints;

QTOOL_INLINE Sums add_quad_dot(Sums sums, I codes, I w) {
  return Sums(_mm512_dpbusd_epi32(I(sums), codes, w));
}

#include "drivers/common.h"

constexpr size_t kTileRows = 8, kPanelColumns = 32;
// 16 sums and a unit's 8 vectors of weights fit the 32 registers.
constexpr size_t kBlockPanelColumns = 32, kBlockTileRows = 8, kBlockTileVectors = 2;

#include "vnni_tile.h"

#include "drivers/multiply_direct.h"

#include "drivers/all.h"

}  // namespace

extern const Isa kAvx512Vnni = kDrivers;

}  // namespace qtool
