// Copies a block of a GEMM's input rows to scratch; for a convolution, the pixels under each
// window.

// Copies `count` runs of at least one byte. Short runs take two overlapping moves.
template <size_t Piece = 32>
QTOOL_INLINE void copy_runs(uint8_t* to, size_t to_stride, const uint8_t* from,
                            ptrdiff_t from_stride, size_t bytes, size_t count) {
  if constexpr (Piece > 1) {
    if (bytes < Piece) return copy_runs<Piece / 2>(to, to_stride, from, from_stride, bytes, count);
  }
  if (Piece == 32 && bytes > 2 * Piece) {
    for (const size_t last = bytes - 2 * Piece; count > 0; --count, to += to_stride, from += from_stride) {
      for (size_t i = 0; i < last; i += 2 * Piece) memcpy(to + i, from + i, 2 * Piece);
      memcpy(to + last, from + last, 2 * Piece);
    }
    return;
  }
  for (size_t i = 0, last = bytes - Piece; i < count; ++i) {
    memcpy(to + i * to_stride, from + ptrdiff_t(i) * from_stride, Piece);
    memcpy(to + i * to_stride + last, from + ptrdiff_t(i) * from_stride + last, Piece);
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
        copy_runs(place, stride, from, advance, size_t(joined * channels), count);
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
QTOOL_NOINLINE void gather(const GemmJob& job, int zero, size_t group, size_t row, size_t count,
                           uint8_t* to, size_t stride) {
  const size_t depth = job.weights->depth, padded = job.weights->padded_depth;
  const uint8_t padding = uint8_t(zero ^ flip_of(job.x));
  if (padded > depth) {
    for (size_t r = 0; r < count; ++r) memset(to + r * stride + padded - kUnit, padding, kUnit);
  }
  if (job.windowed) {
    gather_windows(job, group, row, count, to, stride, padding);
  } else if (depth > 0) {
    copy_runs(to, stride, row_of(job.x, row, group), job.x.stride[2], depth, count);
  }
  if ((job.x.type == Type::s8) == kSignedInput) return;
  for (size_t r = 0; r < count; ++r) {
    for (uint8_t *unit = to + r * stride, *end = unit + padded; unit < end; unit += kUnit) {
      for (size_t i = 0; i < kUnit; ++i) unit[i] ^= 0x80;
    }
  }
}
