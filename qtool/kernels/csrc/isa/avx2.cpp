// AVX2 with FMA.
#include <immintrin.h>

#include "drivers/prelude.h"

namespace qtool {
namespace {

#include "avx2.h"

#include "drivers/common.h"

constexpr size_t kTileRows = 6, kPanelColumns = 16;
// 4 sums and the 8 vectors of a unit's nibbles fit the 16 registers.
constexpr size_t kBlockPanelColumns = 16, kBlockTileRows = 4, kBlockTileVectors = 1;

#include "pairs_unit.h"

#include "drivers/multiply_pairs.h"

#include "drivers/all.h"

}  // namespace

extern const Isa kAvx2 = kDrivers;

}  // namespace qtool
