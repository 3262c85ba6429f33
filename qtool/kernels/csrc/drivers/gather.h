// Copies a block of a GEMM's input rows to scratch; for a convolution, the pixels under each window.

QTOOL_INLINE void copy_run(uint8_t* to, const uint8_t* from, size_t bytes) {
  if (bytes >= 128) {
    memcpy(to, from, bytes);
  } else {
    copy_short(to, from, bytes);
  }
}

// `count` windows of one output line whose taps `xs` are inside the image.
void gather_line(const GemmJob& job, const Position& position, const Taps& xs, size_t count,
                 const uint8_t* image, uint8_t* to, size_t stride, uint8_t padding) {
  const Window& w = job.window;
  const Taps zs = position.taps(w, 0), ys = position.taps(w, 1);
  const ptrdiff_t channels = ptrdiff_t(job.x.shape[3]), pixel = job.x.stride[2];
  const ptrdiff_t inside = (zs.end - zs.first) * (ys.end - ys.first) * (xs.end - xs.first);
  if (size_t(inside * channels) != job.weights->depth) {
    for (size_t i = 0; i < count; ++i) memset(to + i * stride, padding, job.weights->depth);
  }
  const ptrdiff_t joined = pixel == channels && w.dilation[2] == 1 ? xs.end - xs.first : 1;
  const ptrdiff_t advance = w.stride[2] * pixel;
  for (ptrdiff_t z = zs.first; z < zs.end; ++z) {
    for (ptrdiff_t y = ys.first; y < ys.end; ++y) {
      for (ptrdiff_t x = xs.first; x < xs.end; x += joined) {
        const uint8_t* from = image + pixel * position.pixel(w, zs.origin + z * w.dilation[0],
                                                             ys.origin + y * w.dilation[1],
                                                             xs.origin + x * w.dilation[2]);
        uint8_t* place = to + ((z * w.kernel[1] + y) * w.kernel[2] + x) * channels;
        const size_t bytes = size_t(joined * channels);
        for (size_t i = 0; i < count; ++i) {
          copy_run(place + i * stride, from + ptrdiff_t(i) * advance, bytes);
        }
      }
    }
  }
}

void gather_windows(const GemmJob& job, size_t group, size_t row, size_t count, uint8_t* to,
                    size_t stride, uint8_t padding) {
  const Window& w = job.window;
  const ptrdiff_t room = w.input[2] + w.before[2] - (w.kernel[2] - 1) * w.dilation[2] - 1;
  const ptrdiff_t whole_until = lesser(room / w.stride[2] + 1, w.output[2]);
  for (Position position(w, row); count > 0;) {
    const Taps xs = position.taps(w, 2);
    const bool interior = xs.end - xs.first == w.kernel[2];
    const size_t alike = interior ? lesser(count, size_t(whole_until - position.place[2])) : 1;
    gather_line(job, position, xs, alike, row_of(job.x, 0, group), to, stride, padding);
    position.advance(w, ptrdiff_t(alike));
    to += alike * stride;
    count -= alike;
  }
}

// `zero` is the zero point as uint8. Rows come out in the signedness that the ISA multiplies.
void gather(const GemmJob& job, int zero, size_t group, size_t row, size_t count, uint8_t* to,
            size_t stride) {
  const size_t depth = job.weights->depth, padded = job.weights->padded_depth;
  const uint8_t padding = uint8_t(zero ^ flip_of(job.x));
  if (padded > depth) {
    for (size_t r = 0; r < count; ++r) memset(to + r * stride + padded - kUnit, padding, kUnit);
  }
  if (job.windowed) {
    gather_windows(job, group, row, count, to, stride, padding);
  } else if (depth > 0) {
    for (size_t r = 0; r < count; ++r) copy_run(to + r * stride, row_of(job.x, row + r, group), depth);
  }
  if ((job.x.type == Type::s8) == kSignedInput) return;
  for (size_t r = 0; r < count; ++r) {
    for (uint8_t *unit = to + r * stride, *end = unit + padded; unit < end; unit += kUnit) {
      for (size_t i = 0; i < kUnit; ++i) unit[i] ^= 0x80;
    }
  }
}
