// The Multiplier of an ISA whose dot product cannot saturate. The ISA declares:
//   kTileRows, kPanelColumns (dividing kStrip), kStep (bytes of one column kept together: 4 or 8),
//   kSignedInput (the tile wants its rows as int8, not uint8), and
//   template <size_t N> void tile(const uint8_t* rows, ptrdiff_t stride, const int8_t* weights,
//                                 size_t depth, const int32_t* start, int32_t* sums,
//                                 uintptr_t ahead, size_t pace)
// which sets N rows of sums, kStrip apart, to start + rows @ weights modulo 2^32. At depth k it
// may prefetch ahead + k * pace.

#include "multiplier.h"

struct Multiplier {
  static size_t survey_bytes(size_t) { return 0; }
  static void survey(const int8_t*, size_t, uint8_t*) {}
  static void conclude(const uint8_t*, size_t, PackedWeights&) {}

  static size_t notes_bytes(size_t, size_t) { return 0; }
  static void study(const Rows&, const PackedWeights&, uint8_t*) {}

  static void multiply(const Rows& rows, const PackedWeights&, const Panel& panel, uint8_t*,
                       int32_t* sums) {
    // The tiles share the fetching of the next panel, so that its first tile need not wait for it.
    // On an AMD EPYC that makes DistilBERT a sixth faster; a burst before each tile gains little.
    const size_t tiles = divide_up(rows.count, kTileRows), height = divide_up(rows.count, tiles);
    const size_t pace = divide_up(kPanelColumns, tiles);
    uintptr_t ahead = reinterpret_cast<uintptr_t>(panel.weights) + rows.depth * kPanelColumns;
    for (size_t r = 0; r < rows.count; r += height, ahead += pace * rows.depth) {
      with_count<kTileRows>(lesser(height, rows.count - r), [&](auto n) {
        tile<decltype(n)::value>(rows.data + ptrdiff_t(r) * rows.stride, rows.stride, panel.weights,
                                 rows.depth, panel.raw_start, sums + r * kStrip, ahead, pace);
      });
    }
  }
};
