// LSTM and GRU cells. reference/recurrent.py does the same operations in the same order.

QTOOL_INLINE Block hyperbolic_tangent(const Block& x) {
  return fused(sigmoid(x + x), all(2.f), all(-1.f));
}

QTOOL_NOINLINE void advance_cell(const RecurrentJob& job, size_t step, size_t row,
                                 const View& state) {
  const size_t width = job.out.shape[3];
  const float *x = row_of<float>(job.x, row, step), *sums = row_of<float>(job.sums, row);
  for (size_t c = 0; c < width; c += kBlock) {
    const size_t left = width - c;
    const auto fed = [&](size_t gate) { return read(x + gate * width + c, left); };
    const auto recalled = [&](size_t gate) {
      return read(sums + gate * width + c, left) + block_at(job.bias + gate * width + c);
    };
    const Block first = sigmoid(fed(0) + recalled(0)), second = sigmoid(fed(1) + recalled(1));
    float* out = row_of<float>(job.out, row, step) + c;
    if (job.cell.data) {
      const Block kept = sigmoid(fed(2) + recalled(2)) *
                         read(row_of<float>(step ? job.cell : job.first_cell, row) + c, left);
      const Block cell = kept + first * hyperbolic_tangent(fed(3) + recalled(3));
      write(row_of<float>(job.cell, row) + c, left, cell);
      write(out, left, second * hyperbolic_tangent(cell));
    } else {
      const Block fresh = hyperbolic_tangent(fed(2) + second * recalled(2));
      write(out, left, fresh + first * (read(row_of<float>(state, row) + c, left) - fresh));
    }
  }
}

void recurrent(const RecurrentJob& job, Pool& pool) {
  FloatGemmJob product{job.first_state, job.sums, job.panels};
  for (size_t step = 0; step < job.out.shape[1]; ++step) {
    float_gemm(product, pool);
    parallel_rows(pool, job.out.shape[2], job.x.shape[3], 0, [&](size_t row, size_t end, Worker&) {
      for (; row < end; ++row) advance_cell(job, step, row, product.x);
    });
    product.x.data = row_of(job.out, 0, step);
    product.x.stride[2] = job.out.stride[2];
  }
}
