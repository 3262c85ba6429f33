// Quantize, dequantize, GELU, sigmoid, add, multiply and table lookup over [matrices, rows,
// columns].

// Calls f(matrix, row, first column, end column, worker) on every piece of the view.
template <class Function>
void each_piece(Pool& pool, const View& view, const Function& f) {
  const size_t rows = view.shape[2], columns = view.shape[3], cuts = divide_up(columns, kGrain);
  const size_t pieces = view.shape[1] * rows * cuts;
  parallel_rows(pool, pieces, columns, 0, [&](size_t piece, size_t end, Worker& worker) {
    size_t cut = piece % cuts, row = piece / cuts % rows, matrix = piece / cuts / rows;
    for (; piece < end; ++piece) {
      f(matrix, row, cut * kGrain, lesser(columns, (cut + 1) * kGrain), worker);
      if (++cut < cuts) continue;
      cut = 0;
      if (++row == rows) row = 0, ++matrix;
    }
  });
}

QTOOL_INLINE Block read_real(const ConvertJob& job, const uint8_t* row, size_t c, size_t left) {
  if (job.x.type == Type::f32) return read(reinterpret_cast<const float*>(row) + c, left);
  const int32_t* zero = job.zero + (c & job.mask);
  const Block scale = block_at(job.scale + (c & job.mask));
  if (job.x.type == Type::i32) {
    int32_t spare[kBlock];
    return difference(whole(reinterpret_cast<const int32_t*>(row) + c, left, spare), zero) * scale;
  }
  const uint8_t flip = flip_of(job.x);
  return (read(row + c, left, flip) - all(flip) - block_at(zero)) * scale;
}

constexpr ptrdiff_t kColours = 3;

// From an image's planes, `plane` bytes apart, to its pixels. Compilers turn the loop of fixed
// length into shuffles.
template <class T>
QTOOL_NOINLINE void interleave_colours(uint8_t* to, const uint8_t* from, ptrdiff_t plane,
                                       size_t count) {
  constexpr size_t kRun = 64 / sizeof(T);
  for (; count >= kRun; count -= kRun, from += 64, to += kColours * 64) {
    T a[kRun], b[kRun], c[kRun], pixels[kColours * kRun];
    memcpy(a, from, 64), memcpy(b, from + plane, 64), memcpy(c, from + 2 * plane, 64);
    for (size_t i = 0; i < kRun; ++i) {
      pixels[3 * i] = a[i], pixels[3 * i + 1] = b[i], pixels[3 * i + 2] = c[i];
    }
    memcpy(to, pixels, sizeof pixels);
  }
  for (; count > 0; --count, from += sizeof(T)) {
    for (ptrdiff_t c = 0; c < kColours; ++c, to += sizeof(T)) memcpy(to, from + c * plane, sizeof(T));
  }
}

// One task writes every channel of its pixels, so that threads share no cache lines.
void quantize_planes(const ConvertJob& job, Pool& pool) {
  const size_t channels = job.x.shape[2], pixels = job.x.shape[3];
  constexpr size_t kRun = 256;
  const size_t runs = divide_up(pixels, kRun);
  const auto quantize_run = [&](size_t image, size_t first, size_t count) {
    const Quantizer& q = job.quantizer;
    const Narrower narrower(q.codes);
    const ptrdiff_t step = job.out.stride[3];
    const bool is_image = channels == kColours && step == kColours && job.out.stride[2] == 1;
    uint8_t planes[kColours * kRun];
    for (size_t channel = 0; channel < channels; ++channel) {
      const float* x = row_of<float>(job.x, channel, image) + first;
      const size_t c = channel & q.mask;
      uint8_t* codes = planes + (is_image ? channel * kRun : 0);
      for (size_t i = 0; i < count; i += kBlock) {
        const Block smooth = (read(x + i, count - i) + all(q.shift[c])) * all(q.multiplier[c]);
        const Block steps = smooth / all(q.scale[c]);
        write(codes + i, kBlock, q.zero ? rounded(steps) + all(q.zero[c]) : steps, narrower);
      }
      if (is_image) continue;
      uint8_t* out = row_of(job.out, channel, image) + ptrdiff_t(first) * step;
      QTOOL_UNROLL
      for (size_t i = 0; i < count; ++i) out[ptrdiff_t(i) * step] = codes[i];
    }
    if (!is_image) return;
    interleave_colours<uint8_t>(row_of(job.out, 0, image) + first * kColours, planes, kRun, count);
  };
  parallel_rows(pool, job.x.shape[1] * runs, channels * kRun, 0,
                [&](size_t i, size_t end, Worker&) {
                  for (; i < end; ++i) {
                    quantize_run(i / runs, i % runs * kRun, lesser(kRun, pixels - i % runs * kRun));
                  }
                });
}

void convert(const ConvertJob& job, Pool& pool) {
  if (job.planar) return quantize_planes(job, pool);
  each_piece(pool, job.out, [&](size_t matrix, size_t row, size_t c, size_t end, Worker&) {
    const RealWriter writer(job.out, job.quantizer);
    const uint8_t* x = row_of(job.x, row, matrix);
    uint8_t* out = row_of(job.out, row, matrix);
    for (; c < end; c += kBlock) {
      Block real = read_real(job, x, c, end - c);
      if (job.gelu != Gelu::none) real = gelu(real, job.gelu);
      if (job.sigmoid) real = sigmoid(real);
      writer.write_at(out, c, end - c, real, c);
    }
  });
}

void dynamic_quantize(const DynamicQuantizeJob& job, Pool& pool) {
  ConvertJob rest = job.convert;
  const Quantizer& q = job.convert.quantizer;
  const size_t threads = thread_count(pool);
  for (size_t i = 0; i < threads; ++i) job.extremes[i] = {};
  each_piece(pool, rest.x, [&](size_t matrix, size_t row, size_t c, size_t end, Worker& worker) {
    const float* x = row_of<float>(rest.x, row, matrix);
    Extremes& seen = job.extremes[worker.index];
    Block low = all(seen.low), high = all(seen.high);
    for (; c < end; c += kBlock) {
      const size_t channel = c & q.mask;
      Block smooth =
          (read(x + c, end - c) + block_at(q.shift + channel)) * block_at(q.multiplier + channel);
      if (end - c < kBlock) {
        float kept[kBlock];
        put(kept, smooth);
        smooth = read(kept, end - c);
      }
      low = at_most(smooth, low);
      high = at_least(smooth, high);
    }
    seen.low = -largest(all(0.f) - low);
    seen.high = largest(high);
  });
  float low = 0, high = 0;
  for (size_t i = 0; i < threads; ++i) {
    low = lesser(job.extremes[i].low, low);
    high = greater(job.extremes[i].high, high);
  }
  const float scale = high > low ? (high - low) / 255.f : 1.f;
  const float zero = lesser(greater(-low / scale, 0.f), 255.f) + kRounder - kRounder;
  job.params[0] = scale;
  job.params[1] = zero;
  for (size_t c = 0; c < (rest.x.shape[3] & q.mask) + kVectorSlack; ++c) job.scales[c] = scale;
  rest.quantizer.scale = job.scales;
  rest.quantizer.zero = nullptr;
  rest.quantizer.codes = {int(zero), 0, 255, 0};
  convert(rest, pool);
}

void binary(const BinaryJob& job, Pool& pool) {
  each_piece(pool, job.out, [&](size_t matrix, size_t row, size_t c, size_t end, Worker&) {
    const Narrower narrower(job.codes);
    const uint8_t a_flip = flip_of(job.a), b_flip = flip_of(job.b);
    const Block a_zero = all(float(job.a_zero + a_flip)), b_zero = all(float(job.b_zero + b_flip));
    const Block a_ratio = all(job.a_ratio), b_ratio = all(job.b_ratio);
    const uint8_t *a = row_of(job.a, row, matrix), *b = row_of(job.b, row, matrix);
    uint8_t* out = row_of(job.out, row, matrix);
    for (const bool multiply = job.multiply; c < end; c += kBlock) {
      const Block x = read(a + c, end - c, a_flip) - a_zero;
      const Block y = read(b + c, end - c, b_flip) - b_zero;
      write(out + c, end - c, multiply ? x * y * a_ratio : x * a_ratio + y * b_ratio, narrower);
    }
  });
}

void lookup(const LookupJob& job, Pool& pool) {
  const Table table(job.table);
  each_piece(pool, job.out, [&](size_t matrix, size_t row, size_t c, size_t end, Worker&) {
    table.look_up(row_of(job.out, row, matrix) + c, row_of(job.x, row, matrix) + c, end - c);
  });
}
