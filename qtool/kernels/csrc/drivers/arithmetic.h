// Plain float arithmetic and copies, for the work between layers that has no kernel of its own.

// `step` is 1, or 0 for an operand that repeats one value along the row.
QTOOL_INLINE F operand_at(const float* row, size_t step, size_t c) {
  return step ? load(row + c) : splat(*row);
}

template <class Vectors, class Scalars>
void combine(const ArithmeticJob& job, Pool& pool, Vectors vectors, Scalars scalars) {
  const size_t a_step = job.a.stride[3] != 0, b_step = job.b.stride[3] != 0;
  each_piece(pool, job.out, [&](size_t matrix, size_t row, size_t c, size_t end, Worker&) {
    const float *a = row_of<float>(job.a, row, matrix), *b = row_of<float>(job.b, row, matrix);
    float* out = row_of<float>(job.out, row, matrix);
    for (; c + kLanes <= end; c += kLanes) {
      store(out + c, vectors(operand_at(a, a_step, c), operand_at(b, b_step, c)));
    }
    for (; c < end; ++c) out[c] = scalars(a[c * a_step], b[c * b_step]);
  });
}

void arithmetic(const ArithmeticJob& job, Pool& pool) {
#define QTOOL_COMBINE(vectors, scalars)                               \
  combine(                                                            \
      job, pool, [](F a, [[maybe_unused]] F b) { return (vectors); }, \
      [](float a, [[maybe_unused]] float b) { return (scalars); })
  switch (job.kind) {
    case ArithmeticJob::copy:
      return QTOOL_COMBINE(a, a);
    case ArithmeticJob::sum:
      return QTOOL_COMBINE(add(a, b), a + b);
    case ArithmeticJob::difference:
      return QTOOL_COMBINE(sub(a, b), a - b);
    case ArithmeticJob::product:
      return QTOOL_COMBINE(mul(a, b), a * b);
    case ArithmeticJob::quotient:
      return QTOOL_COMBINE(divide(a, b), a / b);
  }
#undef QTOOL_COMBINE
}
