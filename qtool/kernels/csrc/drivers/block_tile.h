// A few rows of block-quantized input times one panel of block-quantized weights.

// What a tile needs of one block of one row, besides its codes.
struct BlockNote {
  float step;
  // With one zero point, its share of the block's sum. Else minus the codes' sum, as one int16.
  int32_t start;
};

// The input of a tile of N rows: codes as [unit][N][kUnit], and notes as [block][N].
struct BlockRows {
  int8_t* codes;
  BlockNote* notes;
};

constexpr size_t kPanelVectors = kBlockPanelColumns / kLanes;
static_assert(kStrip % kBlockPanelColumns == 0 && kPanelVectors % 2 == 0 && kUnit % kLanes == 0);

// How many bytes ahead the weights are fetched. On AMD EPYC with AVX-512 VNNI, one row was slower
// with less and no faster with more.
constexpr size_t kFetchAhead = 4096;

constexpr int weight_offset(int bits) { return bits == 8 ? kByteOffset : 0; }

// The zero points of one of a panel's vectors of columns.
template <int Bits>
QTOOL_INLINE I zero_points(const uint8_t* zeros, size_t vector) {
  if constexpr (Bits == 8) return sub_int(widen(zeros + vector * kLanes), splat_int(kByteOffset));
  const I both = widen(zeros + vector % (kPanelVectors / 2) * kLanes);
  return vector < kPanelVectors / 2 ? low_nibbles(both) : high_nibbles(both);
}

// One vector of columns of one unit, as four vectors of bytes.
template <int Bits>
QTOOL_INLINE void read_unit(I (&quads)[4], const uint8_t* unit, size_t vector) {
  const int32_t* words = reinterpret_cast<const int32_t*>(unit) + vector * kLanes;
  QTOOL_UNROLL
  for (size_t i = 0; i < Bits / 2; ++i) {
    const I word = load(words + i * kBlockPanelColumns);
    if constexpr (Bits == 8) {
      quads[i] = word;
    } else {
      quads[2 * i] = low_nibbles(word), quads[2 * i + 1] = high_nibbles(word);
    }
  }
}

// Writes N rows of `Across` vectors to `out`, whose rows are kStrip apart, from vector `first` on.
template <int Bits, size_t N, size_t Across>
QTOOL_NOINLINE void block_tile(BlockRows rows, const PackedBlocks& weights, const uint8_t* panel,
                               size_t first, float* out) {
  constexpr size_t kUnitBytes = kBlockPanelColumns * kUnit * Bits / 8;
  // A tall tile needs its registers for the integer sums, so its totals stay in `out`.
  constexpr bool kHeld = N <= 2;
  if constexpr (Across == kPanelVectors) first = 0;
  const size_t scale_bytes = weights.scale_bytes, zero_bytes = weights.zero_bytes;
  const size_t block_units = weights.block_size / kUnit;
  const bool half_scales = weights.half_scales;
  const auto place = [&](size_t i) {
    return out + i / Across * kStrip + (first + i % Across) * kLanes;
  };
  F totals[N * Across];
  QTOOL_UNROLL
  for (size_t i = 0; i < N * Across; ++i) store(place(i), totals[i] = splat(0.f));
  for (size_t left = weights.padded_depth / kUnit; left > 0; rows.notes += N) {
    const uint8_t* scales = panel;
    prefetch(uintptr_t(panel) + kFetchAhead);
    if (scale_bytes + zero_bytes > 64) prefetch(uintptr_t(panel) + kFetchAhead + 64);
    panel += scale_bytes + zero_bytes;
    Sums sums[N * Across];
    if (zero_bytes) {
      QTOOL_UNROLL
      for (size_t j = 0; j < Across; ++j) {
        const I zero = zero_points<Bits>(scales + scale_bytes, first + j);
        QTOOL_UNROLL
        for (size_t r = 0; r < N; ++r) {
          sums[r * Across + j] = Sums(pair_dot(zero, splat_int(rows.notes[r].start)));
        }
      }
    } else {
      QTOOL_UNROLL
      for (size_t i = 0; i < N * Across; ++i) {
        sums[i] = Sums(splat_int(rows.notes[i / Across].start));
      }
    }
    size_t units = lesser(left, block_units);
    left -= units;
    do {
      I quads[Across][4];
      QTOOL_UNROLL
      for (size_t line = 0; line < kUnitBytes; line += 64)
        prefetch(uintptr_t(panel) + kFetchAhead + line);
      QTOOL_UNROLL
      for (size_t j = 0; j < Across; ++j) read_unit<Bits>(quads[j], panel, first + j);
      QTOOL_UNROLL
      for (size_t i = 0; i < N * Across; ++i) {
        sums[i] = add_unit_dot<Bits>(sums[i], quads[i % Across], rows.codes + i / Across * kUnit);
      }
      panel += kUnitBytes, rows.codes += N * kUnit;
    } while (--units);
    F scale[Across];
    QTOOL_UNROLL
    for (size_t j = 0; j < Across; ++j) {
      const size_t column = (first + j) * kLanes;
      scale[j] = half_scales ? load_halves(scales + 2 * column)
                             : load(reinterpret_cast<const float*>(scales) + column);
    }
    QTOOL_UNROLL
    for (size_t i = 0; i < N * Across; ++i) {
      const F step = mul(splat(rows.notes[i / Across].step), scale[i % Across]);
      const F total = fused(to_float(I(sums[i])), step, kHeld ? totals[i] : load(place(i)));
      if constexpr (kHeld) {
        totals[i] = total;
      } else {
        store(place(i), total);
      }
    }
  }
  if constexpr (kHeld) {
    QTOOL_UNROLL
    for (size_t i = 0; i < N * Across; ++i) store(place(i), totals[i]);
  }
}

// One row reads the whole width of the panel at once, so that its weights are a single stream.
template <int Bits>
void block_panel(BlockRows rows, size_t count, const PackedBlocks& weights, const uint8_t* panel,
                 float* out) {
  with_count<kBlockTileRows>(count, [&](auto n) {
    constexpr size_t N = decltype(n)::value, kWide = N == 1 ? kPanelVectors : kBlockTileVectors;
    for (size_t first = 0; first < kPanelVectors; first += kWide) {
      block_tile<Bits, N, kWide>(rows, weights, panel, first, out);
    }
  });
}
