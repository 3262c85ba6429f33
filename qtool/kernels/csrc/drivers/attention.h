// Float attention, a few queries at a time, so that the scores never leave the cache.

constexpr size_t kQueries = 6;
constexpr size_t kFloatPanel = 2 * kLanes;

// c = a @ panels, each result one chain of fused multiply-adds. A panel is [depth][kFloatPanel].
template <size_t Rows>
QTOOL_NOINLINE void multiply_floats(const float* a, ptrdiff_t a_stride, const float* panels,
                                    size_t depth, size_t columns, float* c, size_t c_stride) {
  for (size_t first = 0; first < columns; first += kFloatPanel) {
    const float* b = panels + first * depth;
    F sums[Rows][2];
    QTOOL_UNROLL
    for (size_t r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = splat(0.f);
    for (size_t k = 0; k < depth; ++k, b += kFloatPanel) {
      const F left = load(b), right = load(b + kLanes);
      QTOOL_UNROLL
      for (size_t r = 0; r < Rows; ++r) {
        const F x = splat(a[ptrdiff_t(r) * a_stride + ptrdiff_t(k)]);
        sums[r][0] = fused(x, left, sums[r][0]);
        sums[r][1] = fused(x, right, sums[r][1]);
      }
    }
    QTOOL_UNROLL
    for (size_t r = 0; r < Rows; ++r) {
      store(c + r * c_stride + first, sums[r][0]);
      store(c + r * c_stride + first + kLanes, sums[r][1]);
    }
  }
}

class Attention {
 public:
  explicit Attention(const AttentionJob& job)
      : job_(job),
        keys_(job.k.shape[2]),
        depth_(job.k.shape[3]),
        width_(job.v.shape[3]),
        score_stride_(round_up(keys_, kRowPadding) + kRowPadding),
        mix_stride_(round_up(width_, kBlock)),
        key_panels_(layout_.add(round_up(keys_, kFloatPanel) * depth_ * sizeof(float))),
        value_panels_(layout_.add(round_up(width_, kFloatPanel) * keys_ * sizeof(float))),
        scores_(layout_.add(kQueries * score_stride_ * sizeof(float))),
        mixes_(layout_.add(kQueries * mix_stride_ * sizeof(float))) {}

  void run(Pool& pool) const {
    const size_t heads = job_.q.shape[1], queries = job_.q.shape[2];
    constexpr size_t kTaskQueries = 8 * kQueries;
    const size_t cuts = divide_up(queries, kTaskQueries);
    parallel(pool, job_.q.shape[0] * heads * cuts, layout_.size, [&](size_t task, Worker& worker) {
      const size_t batch = task / cuts / heads, head = task / cuts % heads;
      if (worker.holds != task / cuts) pack(batch, head, worker);
      worker.holds = task / cuts;
      const size_t first = task % cuts * kTaskQueries, end = lesser(queries, first + kTaskQueries);
      for (size_t query = first; query < end; query += kQueries) {
        attend(batch, head, query, lesser(kQueries, end - query), worker);
      }
    });
  }

 private:
  void pack(size_t batch, size_t head, const Worker& worker) const {
    const size_t depth = depth_, keys = keys_, width = width_;
    float *key_panels = at<float>(worker, key_panels_), *values = at<float>(worker, value_panels_);
    // Padding is computed on but never used; stale subnormals there would only be slow.
    if (worker.holds == kNothing) memset(worker.scratch, 0, layout_.size);
    for (size_t t = 0; t < keys; ++t) {
      const float* key = row_of<float>(job_.k, t, head, batch);
      float* column = key_panels + t / kFloatPanel * kFloatPanel * depth + t % kFloatPanel;
      QTOOL_UNROLL
      for (size_t d = 0; d < depth; ++d) column[d * kFloatPanel] = key[d];
      const float* value = row_of<float>(job_.v, t, head, batch);
      for (size_t c = 0; c < width; c += kFloatPanel) {
        float* to = values + c * keys + t * kFloatPanel;
        if (width - c >= kFloatPanel) {
          store(to, load(value + c));
          store(to + kLanes, load(value + c + kLanes));
        } else {
          copy_short(to, value + c, width - c);
        }
      }
    }
  }

  void attend(size_t batch, size_t head, size_t query, size_t rows, const Worker& worker) const {
    float *scores = at<float>(worker, scores_), *mixes = at<float>(worker, mixes_);
    const size_t keys = keys_, width = width_;
    with_count<kQueries>(rows, [&](auto n) {
      multiply_floats<decltype(n)::value>(row_of<float>(job_.q, query, head, batch),
                                          job_.q.stride[2] / 4, at<float>(worker, key_panels_),
                                          depth_, keys, scores, score_stride_);
    });
    float totals[kQueries];
    const Block scale = all(job_.scale);
    for (size_t r = 0; r < rows; ++r) {
      float* row = scores + r * score_stride_;
      const float* mask =
          job_.mask.data ? row_of<float>(job_.mask, query + r, head, batch) : nullptr;
      for (size_t c = 0; c < keys; c += kBlock) {
        put(row + c, block_at(row + c) * scale + (mask ? read(mask + c, keys - c) : all(0.f)));
      }
    }
    exponentiate(scores, score_stride_, rows, keys, totals);
    with_count<kQueries>(rows, [&](auto n) {
      multiply_floats<decltype(n)::value>(scores, ptrdiff_t(score_stride_),
                                          at<float>(worker, value_panels_), keys, width, mixes,
                                          mix_stride_);
    });
    const RealWriter writer(job_.out, job_.quantizer);
    for (size_t r = 0; r < rows; ++r) {
      const Block inverse = all(totals[r] == 0 ? 0.f : 1.f / totals[r]);
      uint8_t* out = row_of(job_.out, query + r, head, batch);
      for (size_t c = 0; c < width; c += kBlock) {
        const Block mix = block_at(mixes + r * mix_stride_ + c) * inverse;
        writer.write_at(out, c, width - c, mix, head * width + c);
      }
    }
  }

  const AttentionJob& job_;
  const size_t keys_, depth_, width_, score_stride_, mix_stride_;
  Layout layout_;
  const size_t key_panels_, value_panels_, scores_, mixes_;
};

void attention(const AttentionJob& job, Pool& pool) { Attention(job).run(pool); }
