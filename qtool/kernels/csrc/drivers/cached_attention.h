// Causal attention over a cache that stays in place. A row is one query head of one token, and the
// rows of a tile share a head of the cache, so its keys and values are read once for all of them.

class CachedAttention {
 public:
  CachedAttention(const CachedAttentionJob& job, size_t past, size_t count)
      : job_(job),
        past_(past),
        count_(count),
        group_(job.q.shape[2] / job.k.shape[2]),
        depth_(job.k.shape[3]),
        width_(job.v.shape[3]),
        score_stride_(round_up(past + count, kRowPadding) + kRowPadding),
        mix_stride_(round_up(width_, kRowPadding)),
        queries_(layout_.add(kQueries * depth_ * sizeof(float))),
        scores_(layout_.add(kQueries * score_stride_ * sizeof(float))),
        mixes_(layout_.add(kQueries * mix_stride_ * sizeof(float))) {}

  void run(Pool& pool) const {
    constexpr size_t kTaskRows = 8 * kQueries;
    const size_t heads = job_.k.shape[2], rows = count_ * group_, cuts = divide_up(rows, kTaskRows);
    // A tile needs a key that all of its rows see.
    const size_t tile = job_.window && job_.window < kQueries ? 1 : kQueries;
    if (cuts > 1) parallel(pool, heads, 0, [&](size_t head, Worker&) { remember(head); });
    parallel(pool, heads * cuts, layout_.size, [&](size_t task, Worker& worker) {
      const size_t head = task / cuts, first = task % cuts * kTaskRows;
      if (cuts == 1) remember(head);
      for (size_t row = first, end = lesser(rows, first + kTaskRows); row < end; row += tile) {
        attend(head, row, lesser(tile, end - row), worker);
      }
    });
  }

 private:
  float* key_at(size_t head, size_t position) const {
    return row_of<float>(job_.keys, 0, position / kCachePanel, head) + position % kCachePanel;
  }

  size_t end_of(size_t row) const { return past_ + row / group_ + 1; }
  size_t start_of(size_t row) const {
    return job_.window ? end_of(row) - lesser(end_of(row), job_.window) : 0;
  }

  void remember(size_t head) const {
    for (size_t t = 0, depth = depth_; t < count_; ++t) {
      const float* key = row_of<float>(job_.k, head, t);
      float* column = key_at(head, past_ + t);
      for (size_t d = 0; d < depth; ++d) column[d * kCachePanel] = key[d];
      memcpy(row_of(job_.values, past_ + t, head), row_of(job_.v, head, t), width_ * sizeof(float));
    }
  }

  void attend(size_t head, size_t top, size_t rows, const Worker& worker) const {
    float *queries = at<float>(worker, queries_), *scores = at<float>(worker, scores_);
    float* mixes = at<float>(worker, mixes_);
    const auto row_in = [&](const View& view, size_t r) {
      return row_of<float>(view, head * group_ + (top + r) % group_, (top + r) / group_);
    };
    // Scores start at a whole panel, so that each key keeps its lane in the row's sum.
    const size_t base = start_of(top) / kCachePanel * kCachePanel, end = end_of(top + rows - 1);
    for (size_t r = 0; r < rows; ++r) {
      copy_short(queries + r * depth_, row_in(job_.q, r), depth_);
      for (size_t c = 0; c < end - base; c += kBlock) put(scores + r * score_stride_ + c, all(0.f));
      for (size_t c = 0; c < mix_stride_; c += kBlock) put(mixes + r * mix_stride_ + c, all(0.f));
    }
    for (size_t key = base; key < end; key += kFloatPanel) {
      extend_products(rows, top == 0, queries, ptrdiff_t(depth_), key_at(head, key), kCachePanel,
                      depth_, scores + key - base, score_stride_,
                      uintptr_t(row_of(job_.values, key, head)));
    }
    float totals[kQueries];
    const Block scale = all(job_.scale);
    for (size_t r = 0; r < rows; ++r) {
      float* row = scores + r * score_stride_;
      const size_t seen = end_of(top + r) - base;
      for (size_t c = 0; c < seen; c += kBlock) put(row + c, block_at(row + c) * scale);
      for (size_t c = start_of(top + r) - base; c > 0; --c) row[c - 1] = -HUGE_VALF;
      totals[r] = exponentiate(row, seen);
    }
    const auto mix = [&](size_t r, size_t height, size_t from, size_t to) {
      for (size_t c = 0; from < to && c < width_; c += kFloatPanel) {
        extend_products(height, false, scores + r * score_stride_ + from - base,
                        ptrdiff_t(score_stride_), row_of<float>(job_.values, from, head) + c,
                        job_.values.shape[3], to - from, mixes + r * mix_stride_ + c, mix_stride_);
      }
    };
    // No row touches a value that it does not see: even at weight zero, infinity would spoil it.
    const size_t shared_start = start_of(top + rows - 1), shared_end = end_of(top);
    for (size_t r = 0; r < rows; ++r) mix(r, 1, start_of(top + r), shared_start);
    mix(0, rows, shared_start, shared_end);
    for (size_t r = 0; r < rows; ++r) {
      mix(r, 1, shared_end, end_of(top + r));
      const Block inverse = all(totals[r] == 0 ? 0.f : 1.f / totals[r]);
      float* out = row_in(job_.out, r);
      for (size_t c = 0; c < width_; c += kBlock) {
        write(out + c, width_ - c, block_at(mixes + r * mix_stride_ + c) * inverse);
      }
    }
  }

  const CachedAttentionJob& job_;
  const size_t past_, count_, group_, depth_, width_, score_stride_, mix_stride_;
  Layout layout_;
  const size_t queries_, scores_, mixes_;
};

void cached_attention(const CachedAttentionJob& job, Pool& pool) {
  const size_t past = size_t(job.span[0]), count = size_t(job.span[1]), room = job.values.shape[2];
  if (count > job.q.shape[1] || past > room || count > room - past) return;
  CachedAttention(job, past, count).run(pool);
}

void fill_cache(const FillCacheJob& job, Pool& pool) {
  const size_t tokens = job.k.shape[2], depth = job.k.shape[3], width = job.v.shape[3];
  const size_t panels = divide_up(tokens, kCachePanel);
  const auto copy_row = [](float* to, const float* from, size_t count) {
    for (size_t c = 0; c < count; c += 16) prefetch(uintptr_t(from + c) + kFetchAhead);
    for (size_t c = 0; c < count; c += kBlock) write(to + c, count - c, read(from + c, count - c));
  };
  parallel(pool, job.k.shape[1] * panels, 0, [&](size_t task, Worker&) {
    const size_t head = task / panels, first = task % panels * kCachePanel;
    float* column = row_of<float>(job.keys, 0, task % panels, head);
    for (size_t t = first; t < lesser(tokens, first + kCachePanel); ++t, ++column) {
      const float *key = row_of<float>(job.k, t, head), *value = row_of<float>(job.v, t, head);
      copy_row(row_of<float>(job.values, t, head), value, width);
      if (job.v_copy.data) copy_row(row_of<float>(job.v_copy, t, head), value, width);
      if (job.k_copy.data) copy_row(row_of<float>(job.k_copy, t, head), key, depth);
      QTOOL_UNROLL
      for (size_t d = 0; d < depth; ++d) column[d * kCachePanel] = key[d];
    }
  });
}
