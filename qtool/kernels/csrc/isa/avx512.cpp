// AVX-512 without VNNI.
#include <immintrin.h>

#include "drivers/prelude.h"

namespace qtool {
namespace {

#include "avx512.h"

#include "drivers/common.h"

// A panel of 64 columns would waste half its work on the narrow layers of mobile networks.
constexpr size_t kTileRows = 8, kPanelColumns = 32;
// A second vector of columns would need 16 sums and 16 vectors of nibbles.
constexpr size_t kBlockPanelColumns = 32, kBlockTileRows = 8, kBlockTileVectors = 1;

#include "pairs_unit.h"

#include "drivers/multiply_pairs.h"

#include "drivers/all.h"

}  // namespace

extern const Isa kAvx512 = kDrivers;

}  // namespace qtool
