// Quantizing by row, LayerNorm, softmax and embedding lookup: one row at a time.

void quantize_rows(const QuantizeRowsJob& job, Pool& pool) {
  const size_t n = job.x.shape[3];
  const auto quantize = [&](size_t r, size_t end, Worker& worker) {
    const Quantizer& q = job.quantizer;
    const Narrower narrower(q.codes);
    float* row = at<float>(worker, 0);
    for (; r < end; ++r) {
      const float* x = row_of<float>(job.x, r);
      Block low = all(0.f), high = low;
      for (size_t c = 0; c < n; c += kBlock) {
        const size_t channel = c & q.mask;
        Block smooth =
            (read(x + c, n - c) + block_at(q.shift + channel)) * block_at(q.multiplier + channel);
        put(row + c, smooth);
        if (n - c < kBlock) smooth = read(row + c, n - c);
        low = at_most(smooth, low);
        high = at_least(smooth, high);
      }
      const float needed =
          greater(-largest(all(0.f) - low) * job.per_low, largest(high) * job.per_high);
      const Block step = all(*row_of<float>(job.steps, r) = greater(needed, job.least));
      uint8_t* out = row_of(job.out, r);
      for (size_t c = 0; c < n; c += kBlock) {
        write(out + c, n - c, block_at(row + c) / step, narrower);
      }
    }
  };
  parallel_rows(pool, job.x.shape[2], n, (n + kRowPadding) * sizeof(float), quantize);
}

void layer_norm(const LayerNormJob& job, Pool& pool) {
  const size_t n = job.x.shape[3];
  const auto normalise = [&](size_t r, size_t end, Worker& worker) {
    const RealWriter writer(job.codes, job.quantizer);
    float* row = at<float>(worker, 0);
    const auto optional = [&](const View& v) { return v.data ? row_of<float>(v, r) : nullptr; };
    for (; r < end; ++r) {
      const float *x = row_of<float>(job.x, r), *residual = optional(job.residual);
      float *total = optional(job.total), *out = optional(job.out);
      uint8_t* codes = job.codes.data ? row_of(job.codes, r) : nullptr;
      for (size_t c = 0; c < n; c += kBlock) {
        const Block own = read(x + c, n - c);
        const Block sum = residual ? own + read(residual + c, n - c) : own;
        put(row + c, sum);
        if (total) write(total + c, n - c, sum);
      }
      pad_row(row, n, 0.f);
      if (!job.uncentred) {
        const Block mean = all(row_sum<false>(row, n) / float(n));
        for (size_t c = 0; c < n; c += kBlock) put(row + c, block_at(row + c) - mean);
        pad_row(row, n, 0.f);
      }
      const Block inverse = all(1.f / sqrtf(row_sum<true>(row, n) / float(n) + job.epsilon));
      const float *gamma = job.gamma, *beta = job.beta;
      for (size_t c = 0; c < n; c += kBlock) {
        const Block y = fused(block_at(row + c) * inverse, block_at(gamma + c), block_at(beta + c));
        if (out) write(out + c, n - c, y);
        if (codes) writer.write_at(codes, c, n - c, y, c);
      }
    }
  };
  parallel_rows(pool, job.x.shape[2], n, (n + kRowPadding) * sizeof(float), normalise);
}

void softmax(const SoftmaxJob& job, Pool& pool) {
  const size_t n = job.x.shape[3];
  const auto normalise = [&](size_t r, size_t end, Worker& worker) {
    float* row = at<float>(worker, 0);
    for (; r < end; ++r) {
      memcpy(row, row_of(job.x, r), n * sizeof(float));
      const Block inverse = all(1.f / exponentiate(row, n));
      float* out = row_of<float>(job.out, r);
      for (size_t c = 0; c < n; c += kBlock) write(out + c, n - c, block_at(row + c) * inverse);
    }
  };
  parallel_rows(pool, job.x.shape[2], n, (n + kRowPadding) * sizeof(float), normalise);
}

// Runs on the caller alone: it is a copy, and each index is checked just as it is used.
void embedding(const EmbeddingJob& job, Pool&) {
  const int64_t rows = int64_t(job.table.shape[2]);
  const size_t n = job.table.shape[3];
  const uint8_t flip = flip_of(job.table);
  for (size_t r = 0; r < job.out.shape[2]; ++r) {
    const int64_t index = job.indices.type == Type::i64 ? *row_of<int64_t>(job.indices, r)
                                                        : *row_of<int32_t>(job.indices, r);
    if (index < -rows || index >= rows) {
      *job.bad_index = index;
      return;
    }
    const size_t entry = size_t(index < 0 ? index + rows : index);
    const uint8_t* codes = row_of(job.table, entry);
    const Block zero = all(float(job.zero[entry]) + float(flip)), scale = all(job.scale[entry]);
    float* out = row_of<float>(job.out, r);
    for (size_t c = 0; c < n; c += kBlock) {
      write(out + c, n - c, (read(codes + c, n - c, flip) - zero) * scale);
    }
  }
}
