// The Multiplier for x86 without VNNI, whose vpmaddubsw adds two products in a saturating int16.
// The ISA declares kTileRows, kPanelColumns and the operations that isa/avx2.cpp shows.

#include "multiplier.h"

constexpr size_t kStep = 4;
constexpr bool kSignedInput = false;

#include "pair_limits.h"

// As with Ints, the type must name its lanes.
#if defined(__GNUC__) && !defined(__clang__)
typedef uint16_t Words __attribute__((vector_size(sizeof(I))));
#else
using Words = I;
#endif

QTOOL_INLINE I four_codes(const uint8_t* x) {
  int32_t codes;
  memcpy(&codes, x, 4);
  return splat_int(codes);
}

QTOOL_INLINE I widened(I words) { return pair_dot(words, splat_int(0x10001)); }

// Widens after every step. Weights that are not pair-safe are multiplied as int16, even bytes
// and odd bytes apart, which is exact for any.
template <size_t N, bool kPairSafe>
QTOOL_INLINE void plain_tile(const uint8_t* x, ptrdiff_t stride, const int8_t* w, size_t depth,
                             const int32_t* start, int32_t* out) {
  constexpr size_t kSteps = kPairSafe ? 2 : 1;
  Ints sums[N][kAcross];
  QTOOL_UNROLL
  for (size_t i = 0; i < N * kAcross; ++i) {
    sums[i / kAcross][i % kAcross] = Ints(load(start + i % kAcross * kLanes));
  }
  for (size_t k = 0; k < depth; k += kSteps * kStep) {
    QTOOL_UNROLL
    for (size_t i = 0; i < kSteps * N; ++i) {
      const size_t step = i / N, r = i % N;
      const I codes = four_codes(x + ptrdiff_t(r) * stride + k + step * kStep);
      QTOOL_UNROLL
      for (size_t j = 0; j < kAcross; ++j) {
        const I weights = weights_at(w + k * kPanelColumns, step, j);
        const I dot = kPairSafe ? widened(byte_pair_dot(codes, weights))
                                : add_int(pair_dot(even_unsigned(codes), even_signed(weights)),
                                          pair_dot(odd_unsigned(codes), odd_signed(weights)));
        sums[r][j] = Ints(add_int(I(sums[r][j]), dot));
      }
    }
  }
  QTOOL_UNROLL
  for (size_t i = 0; i < N * kAcross; ++i) {
    store(out + i / kAcross * kStrip + i % kAcross * kLanes, I(sums[i / kAcross][i % kAcross]));
  }
}

template <size_t N>
QTOOL_NOINLINE void plain_tiles(const Rows& rows, size_t r, size_t end,
                                const PackedWeights& weights, const Panel& panel, int32_t* sums) {
  const ptrdiff_t stride = rows.stride;
  const int8_t* w = panel.weights;
  const int32_t* start = panel.raw_start;
  const size_t depth = weights.depth;
  for (const bool safe = weights.pair_safe; r + N <= end; r += N) {
    const uint8_t* x = rows.data + ptrdiff_t(r) * stride;
    if (safe) {
      plain_tile<N, true>(x, stride, w, depth, start, sums + r * kStrip);
    } else {
      plain_tile<N, false>(x, stride, w, depth, start, sums + r * kStrip);
    }
  }
}

void multiply_plainly(const Rows& rows, size_t first, size_t end, const PackedWeights& weights,
                      const Panel& panel, int32_t* sums) {
  constexpr size_t kRows = kTileRows / 2;  // these tiles need more registers for each row
  plain_tiles<kRows>(rows, first, end, weights, panel, sums);
  const size_t rest = (end - first) % kRows;
  if (rest == 0) return;
  with_count<kRows>(rest, [&](auto n) {
    plain_tiles<decltype(n)::value>(rows, end - rest, end, weights, panel, sums);
  });
}

// A panel, as the runs of all its tiles need it.
struct RunPanel {
  const int8_t* weights;
  const int32_t* start;
  // Before each unit and after the last, zero point * weights summed so far in wrapping int16.
  const int32_t* offsets;
  int zero;
  uintptr_t ahead;  // the next panel is fetched from here on, `pace` bytes with every unit
  size_t pace;
};

// One unit whose sum may not fit int16.
QTOOL_NOINLINE void add_unproven(const uint8_t* x, ptrdiff_t stride, size_t rows, const int8_t* w,
                                 int zero, int32_t* out) {
  const uint32_t zeros = uint32_t(zero) * 0x01010101u, zero_row[] = {zeros, zeros, zeros, zeros};
  for (size_t j = 0; j < kAcross; ++j) {
    const auto dot = [&](const uint8_t* row) {
      I sum = widened(byte_pair_dot(four_codes(row), weights_at(w, 0, j)));
      QTOOL_UNROLL
      for (size_t s = 1; s < kUnit / kStep; ++s) {
        sum =
            add_int(sum, widened(byte_pair_dot(four_codes(row + s * kStep), weights_at(w, s, j))));
      }
      return sum;
    };
    const I offset = dot(reinterpret_cast<const uint8_t*>(zero_row));
    for (size_t r = 0; r < rows; ++r) {
      const I centred = sub_int(dot(x + ptrdiff_t(r) * stride), offset);
      store(out + r * kStrip + j * kLanes, add_int(load(out + r * kStrip + j * kLanes), centred));
    }
  }
}

// Steps `first` to `end` of a unit.
template <size_t N>
QTOOL_INLINE void add_steps(Words (&sums)[N][kAcross], const uint8_t* x, ptrdiff_t stride,
                            const int8_t* w, size_t first, size_t end) {
  QTOOL_UNROLL
  for (size_t step = first; step < end; ++step) {
    QTOOL_UNROLL
    for (size_t r = 0; r < N; ++r) {
      const I codes = four_codes(x + ptrdiff_t(r) * stride + step * kStep);
      I products[kAcross];
      QTOOL_UNROLL
      for (size_t j = 0; j < kAcross; ++j)
        products[j] = byte_pair_dot(codes, weights_at(w, step, j));
      QTOOL_UNROLL
      for (size_t j = 0; j < kAcross; ++j)
        sums[r][j] = Words(add_words(I(sums[r][j]), products[j]));
    }
  }
}

// Sums each run of the plan in wrapping int16, and widens once a run.
template <size_t N, Signs kSigns>
QTOOL_NOINLINE void run_tile(const uint8_t* x, ptrdiff_t stride, const uint8_t* plan,
                             RunPanel& panel, int32_t* out) {
  const int8_t* w = panel.weights;
  const int32_t* offsets = panel.offsets;
  uintptr_t ahead = panel.ahead;
  const auto next_unit = [&] { x += kUnit, w += kUnit * kPanelColumns; };
  QTOOL_UNROLL
  for (size_t j = 0; j < kPanelColumns; j += kLanes) {
    const I start = load(panel.start + j);
    QTOOL_UNROLL
    for (size_t r = 0; r < N; ++r) store(out + r * kStrip + j, start);
  }
  for (size_t units; (units = *plan++) != kEnd;) {
    if (units == kUnproven) {
      add_unproven(x, stride, N, w, panel.zero, out);
      next_unit();
      offsets += kPanelColumns;
      continue;
    }
    Words sums[N][kAcross];
    QTOOL_UNROLL
    for (size_t j = 0; j < kAcross; ++j) {
      const int32_t *before = offsets + j * kLanes, *after = before + units * kPanelColumns;
      const I start = kSigns == kOneSign ? splat_int(0) : sub_words(load(before), load(after));
      QTOOL_UNROLL
      for (size_t r = 0; r < N; ++r) sums[r][j] = Words(start);
    }
    offsets += units * kPanelColumns;
    // With a unit's first step outside the loop, adding to a start of zero costs nothing.
    constexpr size_t kOpening = kSigns == kOneSign;
    add_steps(sums, x, stride, w, 0, kOpening);
    for (;;) {
      prefetch(ahead);
      ahead += panel.pace;
      add_steps(sums, x, stride, w, kOpening, kUnit / kStep);
      next_unit();
      if (--units == 0) break;
      add_steps(sums, x, stride, w, 0, kOpening);
    }
    QTOOL_UNROLL
    for (size_t r = 0; r < N; ++r) {
      QTOOL_UNROLL
      for (size_t j = 0; j < kAcross; ++j) {
        store(out + r * kStrip + j * kLanes,
              add_int(widened(I(sums[r][j])), load(out + r * kStrip + j * kLanes)));
      }
    }
  }
  panel.ahead = ahead;
}

struct Multiplier {
  static size_t survey_bytes(size_t depth) { return survey_size(depth); }
  static void survey(const int8_t* panel, size_t depth, uint8_t* found) {
    survey_panel(panel, depth, found);
  }
  static void conclude(const uint8_t* surveys, size_t count, PackedWeights& weights) {
    set_limits(surveys, count, weights);
  }

  // The current panel's offsets, then one plan a tile.
  static size_t notes_bytes(size_t rows, size_t depth) {
    return offsets_bytes(depth) + divide_up(rows, kTileRows) * plan_bytes(depth);
  }

  static void study(const Rows& rows, const PackedWeights& weights, uint8_t* notes) {
    if (!in_runs(rows, weights)) return;
    uint8_t* plan = notes + offsets_bytes(rows.depth);
    Rows tile = rows;
    for (size_t r = 0; r < rows.count; r += kTileRows, plan += plan_bytes(rows.depth)) {
      tile.data = rows.data + ptrdiff_t(r) * rows.stride;
      tile.count = lesser(kTileRows, rows.count - r);
      (rows.zero ? plan_runs<kBothSigns> : plan_runs<kOneSign>)(tile, weights.limits, plan);
    }
  }

  static void multiply(const Rows& rows, const PackedWeights& weights, const Panel& panel,
                       uint8_t* notes, int32_t* sums) {
    if (!in_runs(rows, weights)) return multiply_plainly(rows, 0, rows.count, weights, panel, sums);
    int32_t* offsets = reinterpret_cast<int32_t*>(notes);
    if (rows.zero != 0) sum_offsets(panel.weights, rows, offsets);
    RunPanel run{
        panel.weights,
        panel.centred_start,
        offsets,
        rows.zero,
        reinterpret_cast<uintptr_t>(panel.weights + rows.depth * kPanelColumns),
        lesser<size_t>(64, divide_up(kUnit * kPanelColumns, divide_up(rows.count, kTileRows)))};
    const uint8_t* plan = notes + offsets_bytes(rows.depth);
    for (size_t r = 0; r < rows.count; r += kTileRows, plan += plan_bytes(rows.depth)) {
      if (*plan == kEnd) {
        multiply_plainly(rows, r, lesser(rows.count, r + kTileRows), weights, panel, sums);
        continue;
      }
      with_count<kTileRows>(rows.count - r, [&](auto n) {
        constexpr size_t N = decltype(n)::value;
        const auto tile = rows.zero ? run_tile<N, kBothSigns> : run_tile<N, kOneSign>;
        tile(rows.data + ptrdiff_t(r) * rows.stride, rows.stride, plan, run, sums + r * kStrip);
      });
    }
  }

 private:
  static size_t plan_bytes(size_t depth) { return depth / kUnit + 1; }
  static size_t offsets_bytes(size_t depth) { return (depth / kUnit + 1) * kPanelColumns * 4; }

  // A few rows only wait for the weights to arrive, and a few weights do not repay the proof.
  static bool in_runs(const Rows& rows, const PackedWeights& weights) {
    return weights.pair_safe && rows.count >= 4 && rows.depth > kUnit &&
           lesser(rows.depth, kChunk) * weights.columns >= 48 * kChunk;
  }

  static void sum_offsets(const int8_t* w, const Rows& rows, int32_t* offsets) {
    const I zeros = splat_int(int32_t(uint32_t(rows.zero) * 0x01010101u));
    I sums[kAcross] = {};
    for (size_t k = 0;; k += kUnit, w += kUnit * kPanelColumns, offsets += kPanelColumns) {
      QTOOL_UNROLL
      for (size_t j = 0; j < kAcross; ++j) store(offsets + j * kLanes, sums[j]);
      if (k == rows.depth) return;
      QTOOL_UNROLL
      for (size_t i = 0; i < kUnit / kStep * kAcross; ++i) {
        const size_t j = i % kAcross;
        sums[j] = add_words(sums[j], byte_pair_dot(zeros, weights_at(w, i / kAcross, j)));
      }
    }
  }
};
