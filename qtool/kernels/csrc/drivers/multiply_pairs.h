// The Multiplier for x86 without VNNI, whose vpmaddubsw adds two products in a saturating int16.
// The ISA declares kTileRows, kPanelColumns and the operations on Words that isa/avx2.cpp shows.

constexpr size_t kStep = 4;
constexpr bool kSignedInput = false;
constexpr size_t kAcross = kPanelColumns / kLanes;

#include "pair_limits.h"

QTOOL_INLINE I weights_at(const int8_t* w, size_t step, size_t j) {
  return load(reinterpret_cast<const int32_t*>(w) + step * kPanelColumns + j * kLanes);
}

QTOOL_INLINE I four_codes(const uint8_t* x) {
  int32_t codes;
  memcpy(&codes, x, 4);
  return splat_int(codes);
}

QTOOL_INLINE I widened(Words words) { return pair_dot(as_ints(words), splat_int(0x10001)); }

// Exact for any weights: even and odd bytes are multiplied as int16.
template <size_t N>
QTOOL_NOINLINE void wide_tile(const uint8_t* x, ptrdiff_t stride, const int8_t* w, size_t depth,
                              const int32_t* start, int32_t* out) {
  for (size_t j = 0; j < kAcross; ++j) {
    I sums[N];
    QTOOL_UNROLL
    for (size_t r = 0; r < N; ++r) sums[r] = load(start + j * kLanes);
    for (size_t k = 0; k < depth; k += kStep) {
      const I weights = weights_at(w, k / kStep, j);
      const I even = even_signed(weights), odd = odd_signed(weights);
      QTOOL_UNROLL
      for (size_t r = 0; r < N; ++r) {
        const I codes = four_codes(x + ptrdiff_t(r) * stride + k);
        const I both = add_int(pair_dot(even_unsigned(codes), even), pair_dot(odd_unsigned(codes), odd));
        sums[r] = add_int(sums[r], both);
      }
    }
    QTOOL_UNROLL
    for (size_t r = 0; r < N; ++r) store(out + r * kStrip + j * kLanes, sums[r]);
  }
}

// Exact for pair-safe weights: widens after every step.
template <size_t N>
QTOOL_NOINLINE void pair_tile(const uint8_t* x, ptrdiff_t stride, const int8_t* w, size_t depth,
                              const int32_t* start, int32_t* out) {
  I sums[N][kAcross];
  QTOOL_UNROLL
  for (size_t i = 0; i < N * kAcross; ++i) sums[i / kAcross][i % kAcross] = load(start + i % kAcross * kLanes);
  for (size_t k = 0; k < depth; k += 2 * kStep) {
    QTOOL_UNROLL
    for (size_t i = 0; i < 2 * N; ++i) {
      const size_t step = i / N, r = i % N;
      const I codes = four_codes(x + ptrdiff_t(r) * stride + k + step * kStep);
      QTOOL_UNROLL
      for (size_t j = 0; j < kAcross; ++j) {
        const I weights = weights_at(w + k * kPanelColumns, step, j);
        sums[r][j] = add_int(sums[r][j], widened(byte_pair_dot(codes, weights)));
      }
    }
  }
  QTOOL_UNROLL
  for (size_t i = 0; i < N * kAcross; ++i) {
    store(out + i / kAcross * kStrip + i % kAcross * kLanes, sums[i / kAcross][i % kAcross]);
  }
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
                                 int zero, const int32_t* from, size_t from_stride, int32_t* out) {
  const uint32_t zeros = uint32_t(zero) * 0x01010101u, zero_row[] = {zeros, zeros, zeros, zeros};
  for (size_t j = 0; j < kAcross; ++j) {
    const auto dot = [&](const uint8_t* row) {
      I sum = widened(byte_pair_dot(four_codes(row), weights_at(w, 0, j)));
      QTOOL_UNROLL
      for (size_t s = 1; s < kUnit / kStep; ++s) {
        sum = add_int(sum, widened(byte_pair_dot(four_codes(row + s * kStep), weights_at(w, s, j))));
      }
      return sum;
    };
    const I offset = dot(reinterpret_cast<const uint8_t*>(zero_row));
    for (size_t r = 0; r < rows; ++r) {
      const I centred = sub_int(dot(x + ptrdiff_t(r) * stride), offset);
      store(out + r * kStrip + j * kLanes, add_int(load(from + r * from_stride + j * kLanes), centred));
    }
  }
}

// Sums each run of the plan in wrapping int16, and widens once a run.
template <size_t N>
QTOOL_NOINLINE void run_tile(const uint8_t* x, ptrdiff_t stride, const uint8_t* plan,
                             RunPanel& panel, int32_t* out) {
  const int8_t* w = panel.weights;
  const int32_t *offsets = panel.offsets, *from = panel.start;
  uintptr_t ahead = panel.ahead;
  const size_t pace = panel.pace;
  for (size_t from_stride = 0, units; (units = *plan++) != kEnd; from = out, from_stride = kStrip) {
    if (units == kUnproven) {
      add_unproven(x, stride, N, w, panel.zero, from, from_stride, out);
      x += kUnit, w += kUnit * kPanelColumns, offsets += kPanelColumns, ahead += pace;
      continue;
    }
    Words sums[N][kAcross];
    QTOOL_UNROLL
    for (size_t j = 0; j < kAcross; ++j) {
      const I before = load(offsets + j * kLanes);
      const Words start = sub_words(before, load(offsets + units * kPanelColumns + j * kLanes));
      QTOOL_UNROLL
      for (size_t r = 0; r < N; ++r) sums[r][j] = start;
    }
    offsets += units * kPanelColumns;
    do {
      _mm_prefetch(reinterpret_cast<const char*>(ahead), _MM_HINT_T1);
      ahead += pace;
      QTOOL_UNROLL
      for (size_t step = 0; step < kUnit / kStep; ++step) {
        QTOOL_UNROLL
        for (size_t r = 0; r < N; ++r) {
          const I codes = four_codes(x + ptrdiff_t(r) * stride + step * kStep);
          Words products[kAcross];
          QTOOL_UNROLL
          for (size_t j = 0; j < kAcross; ++j) {
            products[j] = byte_pair_dot(codes, weights_at(w, step, j));
          }
          QTOOL_UNROLL
          for (size_t j = 0; j < kAcross; ++j) sums[r][j] = add_words(sums[r][j], products[j]);
        }
      }
      x += kUnit, w += kUnit * kPanelColumns;
    } while (--units);
    QTOOL_UNROLL
    for (size_t r = 0; r < N; ++r, from += from_stride) {
      QTOOL_UNROLL
      for (size_t j = 0; j < kAcross; ++j) {
        store(out + r * kStrip + j * kLanes, add_int(widened(sums[r][j]), load(from + j * kLanes)));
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
    if (rows.zero == 0) memset(notes, 0, offsets_bytes(rows.depth));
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
    const bool runs = in_runs(rows, weights);
    int32_t* offsets = reinterpret_cast<int32_t*>(notes);
    if (runs && rows.zero != 0) sum_offsets(panel.weights, rows, offsets);
    RunPanel run{panel.weights, panel.centred_start, offsets, rows.zero,
                 reinterpret_cast<uintptr_t>(panel.weights + rows.depth * kPanelColumns),
                 lesser<size_t>(64, divide_up(kUnit * kPanelColumns, divide_up(rows.count, kTileRows)))};
    const uint8_t* plan = notes + offsets_bytes(rows.depth);
    for (size_t r = 0; r < rows.count; r += kTileRows, plan += plan_bytes(rows.depth)) {
      const uint8_t* x = rows.data + ptrdiff_t(r) * rows.stride;
      int32_t* out = sums + r * kStrip;
      with_count<kTileRows>(rows.count - r, [&](auto n) {
        constexpr size_t N = decltype(n)::value;
        if (runs && *plan != kEnd) return run_tile<N>(x, rows.stride, plan, run, out);
        (weights.pair_safe ? pair_tile<N> : wide_tile<N>)(x, rows.stride, panel.weights, rows.depth,
                                                          panel.raw_start, out);
      });
    }
  }

 private:
  static size_t plan_bytes(size_t depth) { return depth / kUnit + 1; }
  static size_t offsets_bytes(size_t depth) { return (depth / kUnit + 1) * kPanelColumns * 4; }

  // A few rows only wait for the weights to arrive, so runs would gain nothing.
  static bool in_runs(const Rows& rows, const PackedWeights& weights) {
    return weights.pair_safe && rows.count >= 4;
  }

  static void sum_offsets(const int8_t* w, const Rows& rows, int32_t* offsets) {
    const I zeros = splat_int(int32_t(uint32_t(rows.zero) * 0x01010101u));
    Words sums[kAcross] = {};
    for (size_t k = 0;; k += kUnit, w += kUnit * kPanelColumns, offsets += kPanelColumns) {
      QTOOL_UNROLL
      for (size_t j = 0; j < kAcross; ++j) store(offsets + j * kLanes, as_ints(sums[j]));
      if (k == rows.depth) return;
      QTOOL_UNROLL
      for (size_t i = 0; i < kUnit / kStep * kAcross; ++i) {
        const size_t j = i % kAcross;
        sums[j] = add_words(sums[j], byte_pair_dot(zeros, weights_at(w, i / kAcross, j)));
      }
    }
  }
};
