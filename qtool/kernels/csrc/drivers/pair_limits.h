// Proves how long a run of vpmaddubsw results may be summed in int16 (see docs/kernels.md).
// An int16 lane sees bytes 0-1 or 2-3 of every four. By Cauchy-Schwarz its centred sum fits when
// |x - zero|^2 * |w|^2 <= 32767^2 over those bytes. A chunk's runs are 1, 2, 4 or 8 units long:
// levels 0 to 3. Every rounding below is towards refusing. All of it uses 256-bit vectors.

constexpr size_t kLevels = 4;
constexpr size_t kChunkUnits = kChunk / kUnit;
// Against rows with no code under the zero point, only weights of one sign can add up.
enum Signs : size_t { kBothSigns, kOneSign };
static_assert(kLimitsPerChunk == 2 * kLevels * 16);

QTOOL_INLINE __m256i load_256(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}

// Where a unit's two lanes sit in a vector of norms or limits.
constexpr size_t slot_of(size_t unit) { return unit / 2 + unit % 2 * 4; }

// The survey: the largest one-signed pair; then for each chunk, sign and run (8 + 4 + 2 + 1 of
// them) the largest |w|^2 / 32 in each lane.
constexpr size_t kRuns = 2 * kChunkUnits - 1;

size_t survey_size(size_t depth) { return (1 + divide_up(depth, kChunk) * 2 * kRuns) * 32; }

void survey_panel(const int8_t* panel, size_t depth, uint8_t* survey) {
  const __m256i zero = _mm256_setzero_si256(), ones = _mm256_set1_epi8(1);
  const auto raise = [&](size_t entry, __m256i value) {
    __m256i* most = reinterpret_cast<__m256i*>(survey) + entry;
    *most = _mm256_max_epu16(*most, value);
  };
  const auto scaled = [](__m256i squares) {
    return _mm256_srli_epi16(_mm256_add_epi16(squares, _mm256_set1_epi16(31)), 5);
  };
  __m256i pair = zero;
  for (size_t chunk = 0; chunk * kChunk < depth; ++chunk) {
    for (size_t column = 0; column < kPanelColumns; column += 8) {
      __m256i up[kRuns], down[kRuns];
      for (size_t unit = 0; unit < kChunkUnits; ++unit) {
        const size_t first = chunk * kChunk + unit * kUnit;
        __m256i ups = zero, downs = zero;
        for (size_t k = first; k < lesser(depth, first + kUnit); k += 4) {
          const __m256i w = load_256(panel + k * kPanelColumns + column * 4);
          const __m256i plus = _mm256_max_epi8(w, zero), minus = _mm256_sub_epi8(plus, w);
          const __m256i gain = _mm256_maddubs_epi16(plus, ones);
          const __m256i loss = _mm256_maddubs_epi16(minus, ones);
          pair = _mm256_max_epu16(pair, _mm256_max_epu16(gain, loss));
          ups = _mm256_add_epi16(ups, scaled(_mm256_maddubs_epi16(plus, w)));
          downs = _mm256_add_epi16(downs, scaled(_mm256_abs_epi16(_mm256_maddubs_epi16(minus, w))));
        }
        up[unit] = ups;
        down[unit] = downs;
      }
      for (size_t run = 0; run < kRuns; ++run) {
        if (run >= kChunkUnits) {
          const size_t half = 2 * (run - kChunkUnits);
          up[run] = _mm256_add_epi16(up[half], up[half + 1]);
          down[run] = _mm256_add_epi16(down[half], down[half + 1]);
        }
        raise(1 + (2 * chunk + kBothSigns) * kRuns + run, _mm256_add_epi16(up[run], down[run]));
        raise(1 + (2 * chunk + kOneSign) * kRuns + run, _mm256_max_epu16(up[run], down[run]));
      }
    }
  }
  raise(0, pair);
}

// Turns the threads' surveys into the largest |x - zero|^2 / 4 that each run allows.
void set_limits(const uint8_t* surveys, size_t count, PackedWeights& weights) {
  const size_t size = survey_size(weights.padded_depth);
  const auto most = [&](size_t entry, size_t lane) {
    uint32_t best = 0;
    for (size_t s = 0; s < count; ++s) {
      uint16_t words[16];
      memcpy(words, surveys + s * size + entry * 32, 32);
      for (size_t i = lane; i < 16; i += 2) best = greater<uint32_t>(best, words[i]);
    }
    return best;
  };
  weights.pair_safe = greater(most(0, 0), most(0, 1)) <= 128;
  for (size_t set = 0; set < 2 * divide_up(weights.padded_depth, kChunk); ++set) {
    for (size_t level = 0, run = 0; level < kLevels; ++level) {
      for (size_t first = 0; first < kChunkUnits; first += size_t{1} << level, ++run) {
        for (size_t lane = 0; lane < 2; ++lane) {
          const uint32_t norm = greater(most(1 + set * kRuns + run, lane), 1u);
          // 65535 is where the rows' norms saturate, so it must never pass.
          const uint16_t limit = uint16_t(lesser(32767u * 32767u / (4 * 32 * norm), 65534u));
          for (size_t unit = first; unit < first + (size_t{1} << level); ++unit) {
            weights.limits[(set * kLevels + level) * 16 + slot_of(unit) * 2 + lane] = limit;
          }
        }
      }
    }
  }
}

// At least |x - zero|^2 / 4 for each lane of each of a chunk's first `units` units.
template <Signs kSigns>
QTOOL_INLINE __m256i unit_norms(const uint8_t* row, size_t units, __m256i zero_point) {
  const __m256i nothing = _mm256_setzero_si256();
  __m256i squares[4];
  QTOOL_UNROLL
  for (size_t i = 0; i < 4; ++i) {
    __m256i x = zero_point;
    if (2 * i + 1 < units) {
      x = load_256(row + 32 * i);
    } else if (2 * i < units) {
      const __m128i half = _mm_loadu_si128(reinterpret_cast<const __m128i*>(row + 32 * i));
      x = _mm256_inserti128_si256(x, half, 0);
    }
    if (kSigns == kBothSigns) {
      x = _mm256_sub_epi8(_mm256_max_epu8(x, zero_point), _mm256_min_epu8(x, zero_point));
    }
    squares[i] = _mm256_maddubs_epi16(x, _mm256_avg_epu8(_mm256_avg_epu8(x, nothing), nothing));
  }
  const __m256i low = _mm256_adds_epu16(_mm256_unpacklo_epi32(squares[0], squares[1]),
                                        _mm256_unpackhi_epi32(squares[0], squares[1]));
  const __m256i high = _mm256_adds_epu16(_mm256_unpacklo_epi32(squares[2], squares[3]),
                                         _mm256_unpackhi_epi32(squares[2], squares[3]));
  return _mm256_adds_epu16(_mm256_unpacklo_epi64(low, high), _mm256_unpackhi_epi64(low, high));
}

// A plan lists the lengths of a tile's runs in units, and ends with kEnd.
constexpr uint8_t kEnd = 0, kUnproven = 255;

// Writes the plan, or only kEnd where widening after every step would be as fast.
template <Signs kSigns>
void plan_runs(const Rows& rows, const uint16_t* limits, uint8_t* plan) {
  const __m256i zero_point = _mm256_set1_epi8(char(rows.zero));
  uint8_t* next = plan;
  size_t cost = 0;  // in quarters of what one unit saves
  for (size_t k = 0; k < rows.depth; k += kChunk, limits += kLimitsPerChunk) {
    const size_t units = lesser(kChunkUnits, (rows.depth - k) / kUnit);
    __m256i most[kLevels] = {};
    for (size_t r = 0; r < rows.count; ++r) {
      const uint8_t* row = rows.data + ptrdiff_t(r) * rows.stride + k;
      const __m256i one = units == kChunkUnits ? unit_norms<kSigns>(row, kChunkUnits, zero_point)
                                               : unit_norms<kSigns>(row, units, zero_point);
      const __m256i two = _mm256_adds_epu16(one, _mm256_permute2x128_si256(one, one, 1));
      const __m256i four = _mm256_adds_epu16(two, _mm256_shuffle_epi32(two, 0xB1));
      const __m256i eight = _mm256_adds_epu16(four, _mm256_shuffle_epi32(four, 0x4E));
      most[0] = _mm256_max_epu16(most[0], one);
      most[1] = _mm256_max_epu16(most[1], two);
      most[2] = _mm256_max_epu16(most[2], four);
      most[3] = _mm256_max_epu16(most[3], eight);
    }
    unsigned proven[kLevels];
    QTOOL_UNROLL
    for (size_t level = 0; level < kLevels; ++level) {
      const __m256i limit = load_256(limits + (kSigns * kLevels + level) * 16);
      const __m256i excess = _mm256_subs_epu16(most[level], limit);
      const __m256i fits = _mm256_cmpeq_epi32(excess, _mm256_setzero_si256());
      proven[level] = unsigned(_mm256_movemask_ps(_mm256_castsi256_ps(fits)));
    }
    // A proven run's halves are proven too, so counting levels finds the longest.
    for (size_t unit = 0; unit < units;) {
      size_t levels = 0;
      QTOOL_UNROLL
      for (size_t level = 0; level < kLevels; ++level) levels += proven[level] >> slot_of(unit) & 1;
      const size_t length = lesser(greater<size_t>(size_t{1} << levels >> 1, 1), units - unit);
      *next++ = levels ? uint8_t(length) : kUnproven;
      cost += levels ? 3 : 11;
      unit += length;
    }
  }
  *(cost < 4 * rows.depth / kUnit ? next : plan) = kEnd;
}
