// AVX2 with the 256-bit VNNI of CPUs that lack AVX-512.
#include <immintrin.h>

#include "drivers/prelude.h"

namespace qtool {
namespace {

#define QTOOL_VNNI
#include "avx2.h"

using Sums = Ints;

QTOOL_INLINE Sums add_quad_dot(Sums sums, I codes, I w) {
  return Sums(_mm256_dpbusd_avx_epi32(I(sums), codes, w));
}

#include "drivers/common.h"

constexpr size_t kTileRows = 6, kPanelColumns = 16;
// 8 sums and a unit's 4 vectors of weights fit the 16 registers.
constexpr size_t kBlockPanelColumns = 16, kBlockTileRows = 8, kBlockTileVectors = 1;

#include "vnni_tile.h"

#include "drivers/multiply_direct.h"

#include "drivers/all.h"

}  // namespace

extern const Isa kAvxVnni = kDrivers;

}  // namespace qtool
