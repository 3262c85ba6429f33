// Max and average pooling.

// Lists the input pixels under one window; returns how many.
size_t list_pixels(const PoolingJob& job, const Position& position, const uint8_t** pixels) {
  const Window& w = job.window;
  const Taps zs = position.taps(w, 0), ys = position.taps(w, 1), xs = position.taps(w, 2);
  size_t count = 0;
  for (ptrdiff_t z = zs.first; z < zs.end; ++z) {
    for (ptrdiff_t y = ys.first; y < ys.end; ++y) {
      const ptrdiff_t line = position.pixel(w, zs.origin + z * w.dilation[0],
                                            ys.origin + y * w.dilation[1], xs.origin);
      for (ptrdiff_t x = xs.first; x < xs.end; ++x) {
        pixels[count++] = row_of(job.x, size_t(line + x * w.dilation[2]));
      }
    }
  }
  return count;
}

// Loops of a fixed length, which every compiler turns into one vector instruction.
template <size_t Width>
QTOOL_INLINE void max_of(const uint8_t* const* pixels, size_t count, size_t channels, uint8_t flip,
                         uint8_t* out) {
  if constexpr (Width > 1) {
    if (channels < Width) return max_of<Width / 2>(pixels, count, channels, flip, out);
  }
  for (size_t next = 0; next < channels; next += Width) {
    const size_t c = lesser(next, channels - Width);
    uint8_t best[Width] = {};
    for (size_t p = 0; p < count; ++p) {
      const uint8_t* x = pixels[p] + c;
      for (size_t i = 0; i < Width; ++i) best[i] = greater(best[i], uint8_t(x[i] ^ flip));
    }
    for (size_t i = 0; i < Width; ++i) best[i] ^= flip;
    memcpy(out + c, best, Width);
  }
}

void average_of(const PoolingJob& job, const Position& position, const uint8_t* const* pixels,
                size_t count, uint8_t* out) {
  const Window& w = job.window;
  double divisor = double(count);
  if (job.count_padding) {
    divisor = 1;
    for (int axis = 0; axis < 3; ++axis) {
      const ptrdiff_t end = w.input[axis] + w.after[axis];
      const Taps taps = taps_within(w, axis, position.place[axis], -w.before[axis], end);
      divisor *= double(taps.end - taps.first);
    }
  }
  const Params input = resolve(job.input, job.x);
  const Block ratio = all(input.scale / (job.output_scale * float(greater(divisor, 1.))));
  const I start = splat_int(int32_t(0u - uint32_t(input.zero) * uint32_t(count)));
  const I flip = splat_int(flip_of(job.x));
  const Narrower narrower(job.codes);
  const size_t channels = job.x.shape[3];
  for (size_t c = 0; c < channels; c += kBlock) {
    I sums[4] = {start, start, start, start};
    for (size_t p = 0; p < count; ++p) {
      alignas(4) uint8_t spare[kBlock];
      const uint8_t* x = whole(pixels[p] + c, channels - c, spare);
      QTOOL_UNROLL
      for (size_t i = 0; i < 4; ++i) {
        sums[i] = add_int(sums[i], exclusive_or(widen(x + i * kLanes), flip));
      }
    }
    const Block total{{to_float(sums[0]), to_float(sums[1]), to_float(sums[2]), to_float(sums[3])}};
    write(out + c, channels - c, total * ratio, narrower);
  }
}

void pooling(const PoolingJob& job, Pool& pool) {
  const Window& w = job.window;
  const size_t channels = job.x.shape[3];
  size_t most = 1;
  for (int axis = 0; axis < 3; ++axis) most *= size_t(lesser(w.kernel[axis], w.input[axis]));
  const auto pool_rows = [&](size_t row, size_t end, Worker& worker) {
    const uint8_t** pixels = at<const uint8_t*>(worker, 0);
    for (Position position(w, row); row < end; ++row, position.advance(w)) {
      const size_t count = list_pixels(job, position, pixels);
      if (job.average) {
        average_of(job, position, pixels, count, row_of(job.out, row));
      } else {
        max_of<32>(pixels, count, channels, flip_of(job.x), row_of(job.out, row));
      }
    }
  };
  parallel_rows(pool, job.out.shape[2], channels * divide_up(most, 16), most * sizeof(void*),
                pool_rows);
}
