// Float rows times float weights, for the layers that a quantized model leaves in float.

static_assert(kCachePanel % kFloatPanel == 0);

// c += a @ b for kFloatPanel columns, carrying on each result's chain of fused multiply-adds.
template <size_t Rows, bool Fetch>
QTOOL_NOINLINE void extend_tile(const float* a, ptrdiff_t a_stride, const float* b, size_t b_stride,
                                size_t depth, float* c, size_t c_stride, uintptr_t next) {
  F sums[Rows][2];
  QTOOL_UNROLL
  for (size_t i = 0; i < 2 * Rows; ++i) {
    sums[i / 2][i % 2] = load(c + i / 2 * c_stride + i % 2 * kLanes);
  }
  for (size_t k = 0; k < depth; ++k, b += b_stride) {
    if constexpr (Fetch) {
      QTOOL_UNROLL
      for (size_t line = 0; line < kFloatPanel * sizeof(float); line += 64) {
        prefetch(uintptr_t(b) + kFetchAhead + line);
        if (next) prefetch(next + k * kFloatPanel * sizeof(float) + line);
      }
    }
    const F left = load(b), right = load(b + kLanes);
    QTOOL_UNROLL
    for (size_t r = 0; r < Rows; ++r) {
      const F x = splat(a[ptrdiff_t(r) * a_stride + ptrdiff_t(k)]);
      sums[r][0] = fused(x, left, sums[r][0]);
      sums[r][1] = fused(x, right, sums[r][1]);
    }
  }
  QTOOL_UNROLL
  for (size_t i = 0; i < 2 * Rows; ++i) {
    store(c + i / 2 * c_stride + i % 2 * kLanes, sums[i / 2][i % 2]);
  }
}

// For up to kQueries rows. `fetch` says that `b` is likely to be in main memory.
// As many bytes as it has are then fetched from `next` too, for the caller's next product.
void extend_products(size_t rows, bool fetch, const float* a, ptrdiff_t a_stride, const float* b,
                     size_t b_stride, size_t depth, float* c, size_t c_stride, uintptr_t next = 0) {
  with_count<kQueries>(rows, [&](auto n) {
    constexpr size_t N = decltype(n)::value;
    const auto multiply = fetch ? extend_tile<N, true> : extend_tile<N, false>;
    multiply(a, a_stride, b, b_stride, depth, c, c_stride, next);
  });
}

void float_gemm(const FloatGemmJob& job, Pool& pool) {
  const size_t rows = job.x.shape[2], depth = job.x.shape[3], columns = job.out.shape[3];
  const auto multiply = [&](size_t panel) {
    const size_t first = panel * kCachePanel, width = lesser(kCachePanel, columns - first);
    for (size_t top = 0; top < rows; top += kQueries) {
      const size_t height = lesser(kQueries, rows - top);
      float sums[kQueries * kCachePanel] = {};
      for (size_t c = 0; c < width; c += kFloatPanel) {
        extend_products(height, top == 0, row_of<float>(job.x, top), job.x.stride[2] / 4,
                        row_of<float>(job.panels, 0, panel) + c, kCachePanel, depth, sums + c,
                        kCachePanel);
      }
      for (size_t r = 0; r < height; ++r) {
        copy_short(row_of<float>(job.out, top + r) + first, sums + r * kCachePanel, width);
      }
    }
  };
  // A product that takes a few microseconds is not worth waking a second thread for.
  const size_t panels = job.panels.shape[1], together = rows * depth * columns < 1 << 17 ? panels : 1;
  parallel(pool, panels / together, 0, [&](size_t task, Worker&) {
    for (size_t i = 0; i < together; ++i) multiply(task + i);
  });
}
