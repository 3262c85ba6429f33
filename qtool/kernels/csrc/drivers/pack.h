// Packs weights into panels, a strip of columns at a time.

static_assert(kStrip % kPanelColumns == 0 && kUnit % kStep == 0);

QTOOL_INLINE size_t packed_index(size_t column, size_t k, size_t depth) {
  const size_t within = column % kPanelColumns;
  return (column - within) * depth + (k - k % kStep) * kPanelColumns + within * kStep + k % kStep;
}

QTOOL_INLINE uint8_t to_signed(const View& source) { return flip_of(source) ^ 0x80; }

// From a [depth][columns] source: the compiler turns these fixed loops into byte interleaves.
QTOOL_INLINE void interleave(const uint8_t* from, ptrdiff_t stride, uint8_t flip, uint8_t* to) {
  uint8_t rows[kStep][kPanelColumns], mixed[kPanelColumns * kStep];
  QTOOL_UNROLL
  for (size_t k = 0; k < kStep; ++k) memcpy(rows[k], from + ptrdiff_t(k) * stride, kPanelColumns);
  for (size_t c = 0; c < kPanelColumns; ++c) {
    QTOOL_UNROLL
    for (size_t k = 0; k < kStep; ++k) mixed[c * kStep + k] = rows[k][c] ^ flip;
  }
  memcpy(to, mixed, sizeof mixed);
}

// Copies one column to `line`, which it is padded in.
void read_column(const View& source, const uint8_t* from, size_t padded, uint8_t* line) {
  const size_t taps = source.shape[2], channels = source.shape[3];
  const ptrdiff_t step = source.stride[3];
  const uint8_t flip = to_signed(source);
  for (size_t tap = 0; tap < taps; ++tap) {
    const uint8_t* x = from + ptrdiff_t(tap) * source.stride[2];
    uint8_t* to = line + tap * channels;
    if (step == 1 && !flip) {
      memcpy(to, x, channels);
    } else {
      QTOOL_UNROLL
      for (size_t c = 0; c < channels; ++c) to[c] = x[ptrdiff_t(c) * step] ^ flip;
    }
  }
  memset(line + taps * channels, 0, padded - taps * channels);
}

void pack_strip(const View& source, const PackedWeights& weights, size_t group, size_t first,
                uint8_t* line, uint8_t* to) {
  const size_t depth = weights.padded_depth, columns = lesser(kStrip, weights.columns - first);
  const uint8_t* from = row_of(source, 0, first, group);
  size_t done = 0;
  if (source.stride[1] == 1 && source.shape[2] == 1 && weights.depth % kStep == 0) {
    const uint8_t flip = to_signed(source);
    const ptrdiff_t stride = source.stride[3];
    done = columns - columns % kPanelColumns;
    for (size_t k = 0; k < depth; k += kStep) {
      for (size_t c = 0; c < done; c += kPanelColumns) {
        uint8_t* step = to + packed_index(c, k, depth);
        if (k < weights.depth) {
          interleave(from + ptrdiff_t(k) * stride + c, stride, flip, step);
        } else {
          memset(step, 0, kPanelColumns * kStep);
        }
      }
    }
  }
  for (size_t c = done; c < round_up(columns, kPanelColumns); ++c) {
    if (c < columns) read_column(source, from + ptrdiff_t(c) * source.stride[1], depth, line);
    if (c == columns) memset(line, 0, depth);
    uint8_t* column = to + packed_index(c, 0, depth);
    for (size_t k = 0; k < depth; k += kUnit) {
      QTOOL_UNROLL
      for (size_t i = 0; i < kUnit; i += kStep) {
        memcpy(column + (k + i) * kPanelColumns, line + k + i, kStep);
      }
    }
  }
}

void pack(const PackJob& job, Pool& pool) {
  PackedWeights& weights = *job.weights;
  const size_t depth = weights.padded_depth, strips = divide_up(weights.columns, kStrip);
  const size_t survey_size = weights.limits ? Multiplier::survey_bytes(depth) : 0;
  if (survey_size) memset(job.surveys, 0, survey_size * thread_count(pool));
  weights.pair_safe = weights.small_sums = false;
  Layout layout;
  const size_t line_at = layout.add(depth), notes = layout.add(Multiplier::notes_bytes(1, depth));
  parallel(pool, weights.groups * strips, layout.size, [&](size_t task, Worker& worker) {
    const size_t group = task / strips, first = task % strips * kStrip;
    const size_t column = group * weights.padded_columns + first;
    uint8_t* line = at<uint8_t>(worker, line_at);
    int8_t* strip = weights.values + column * depth;
    pack_strip(job.source, weights, group, first, line, reinterpret_cast<uint8_t*>(strip));
    memset(line, 1, depth);  // a row of ones sums the columns
    const int32_t nothing[kPanelColumns] = {};
    for (size_t c = 0; c < lesser(kStrip, weights.columns - first); c += kPanelColumns) {
      const int8_t* panel = strip + c * depth;
      Multiplier::multiply({line, 0, 1, depth, 0}, weights, {panel, nothing, nothing},
                           at<uint8_t>(worker, notes), weights.sums + column + c);
      if (survey_size) Multiplier::survey(panel, depth, job.surveys + worker.index * survey_size);
    }
  });
  if (survey_size) Multiplier::conclude(job.surveys, thread_count(pool), weights);
  weights.small_sums = weights.limits && job.source.shape[2] == 9 && Winograd::is_exact_for(weights);
}
