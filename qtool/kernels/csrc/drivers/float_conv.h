// Float convolutions. A piece of the result is made in scratch, and then goes through a formula.

// Rows x Vectors results. The last vector may spill into the rows that follow, so callers do the
// last columns first and the rows in order.
template <size_t Rows, size_t Vectors>
QTOOL_NOINLINE void float_tile(const uint8_t* x, ptrdiff_t x_stride, const float* weights,
                               ptrdiff_t panel_stride, size_t depth, float* out, size_t columns) {
  F sums[Rows * Vectors];
  QTOOL_UNROLL
  for (size_t r = 0; r < Rows; ++r) {
    QTOOL_UNROLL
    for (size_t v = 0; v < Vectors; ++v) sums[r * Vectors + v] = splat(0.f);
  }
  for (; depth > 0; --depth, x += sizeof(float), weights += kCachePanel) {
    F w[Vectors];
    QTOOL_UNROLL
    for (size_t v = 0; v < Vectors; ++v) {
      w[v] = load(weights + ptrdiff_t(v * kLanes / kCachePanel) * panel_stride + v * kLanes % kCachePanel);
    }
    QTOOL_UNROLL
    for (size_t r = 0; r < Rows; ++r) {
      const F value = splat(*reinterpret_cast<const float*>(x + ptrdiff_t(r) * x_stride));
      QTOOL_UNROLL
      for (size_t v = 0; v < Vectors; ++v) sums[r * Vectors + v] = fused(value, w[v], sums[r * Vectors + v]);
    }
  }
  QTOOL_UNROLL
  for (size_t r = 0; r < Rows; ++r) {
    QTOOL_UNROLL
    for (size_t v = 0; v < Vectors; ++v) store(out + r * columns + v * kLanes, sums[r * Vectors + v]);
  }
}

class FloatConv {
 public:
  explicit FloatConv(const FloatConvJob& job)
      : job_(job),
        depth_(job.weights.shape[2]),
        columns_(job.formula.columns),
        pixels_(job.formula.rows),
        in_place_(is_pointwise(job.window)),
        rows_(lesser(pixels_, kRowUnit * greater<size_t>(kPiece / kRowUnit / greater(columns_, depth_), 1))),
        evaluator_(job.formula, rows_, columns_, layout_),
        gathered_(layout_.add(in_place_ ? 0 : rows_ * depth_ * sizeof(float))) {}

  void run(Pool& pool) const {
    const size_t runs = divide_up(pixels_, rows_);
    parallel(pool, job_.formula.matrices * runs, layout_.size, [&](size_t task, Worker& worker) {
      const size_t row = task % runs * rows_;
      const Piece piece{task / runs, row, lesser(rows_, pixels_ - row), 0, columns_};
      compute(piece.matrix * pixels_ + row, piece.rows, worker);
      evaluator_.run(piece, worker);
    });
  }

 private:
  static constexpr size_t kVectors = kLanes == 8 ? 2 : 4;
  static constexpr size_t kRowUnit = 48;  // whole tiles of either height

  static bool is_pointwise(const Window& w) {
    for (int axis = 0; axis < 3; ++axis) {
      const bool moves = w.stride[axis] > 1 || w.before[axis] || w.input[axis] != w.output[axis];
      if (moves || w.kernel[axis] > 1) return false;
    }
    return true;
  }

  void compute(size_t row, size_t rows, const Worker& worker) const {
    const uint8_t* x = in_place_ ? row_of(job_.x, row) : gathered(row, rows, worker);
    const ptrdiff_t stride = in_place_ ? job_.x.stride[2] : ptrdiff_t(depth_ * sizeof(float));
    for (size_t c = round_up(columns_, kVectors * kLanes); c > 0;) {
      c -= kVectors * kLanes;
      const float* weights = row_of<float>(job_.weights, 0, c / kCachePanel) + c % kCachePanel;
      float* out = evaluator_.given_values(worker) + c;
      with_count<kVectors>(divide_up(columns_ - c, kLanes), [&](auto vectors) {
        constexpr size_t V = decltype(vectors)::value, R = 2 * V > kVectors ? 6 : 8;
        size_t r = 0;
        const auto tiles = [&](auto height) {
          for (constexpr size_t H = decltype(height)::value; r + H <= rows; r += H) {
            float_tile<H, V>(x + ptrdiff_t(r) * stride, stride, weights, job_.weights.stride[1] / 4,
                             depth_, out + r * columns_, columns_);
          }
        };
        tiles(Count<R>{}), tiles(Count<2>{}), tiles(Count<1>{});
      });
    }
  }

  // As the integer convolution does it, with each float taken as four bytes.
  const uint8_t* gathered(size_t row, size_t rows, const Worker& worker) const {
    PackedWeights weights{};
    weights.depth = depth_ * sizeof(float);
    GemmJob bytes{};
    bytes.x = job_.x, bytes.window = job_.window, bytes.weights = &weights;
    bytes.x.shape[3] *= sizeof(float);
    gather_windows(bytes, 0, row, rows, at<uint8_t>(worker, gathered_), weights.depth, 0);
    return at<uint8_t>(worker, gathered_);
  }

  const FloatConvJob& job_;
  const size_t depth_, columns_, pixels_;
  const bool in_place_;
  const size_t rows_;
  Layout layout_;
  const Evaluator evaluator_;
  const size_t gathered_;
};

// A task is part of one line of the result. Taps in the padding are passed over.
class FloatDepthwise {
 public:
  explicit FloatDepthwise(const FloatConvJob& job)
      : job_(job),
        w_(job.window),
        channels_(job.formula.columns),
        cuts_(greater<size_t>(size_t(w_.output[2]) / greater(2 * kPiece / channels_, 4 * kPixels), 1)),
        evaluator_(job.formula, divide_up(size_t(w_.output[2]), cuts_), channels_, layout_) {}

  void run(Pool& pool) const {
    const size_t height = size_t(w_.output[1]), width = size_t(w_.output[2]);
    const size_t tasks = job_.formula.matrices * height * cuts_;
    parallel_rows(pool, tasks, width * channels_ / cuts_, layout_.size, [&](size_t task, size_t last, Worker& worker) {
      for (; task < last; ++task) {
        const size_t line = task / cuts_, cut = task % cuts_;
        const size_t first = cut * width / cuts_, end = (cut + 1) * width / cuts_;
        compute(Position(w_, line * width + first), ptrdiff_t(end), evaluator_.given_values(worker));
        evaluator_.run({line / height, line % height * width + first, end - first, 0, channels_}, worker);
      }
    });
  }

 private:
  static constexpr size_t kPixels = 8;

  void compute(const Position& position, ptrdiff_t end, float* out) const {
    const Taps ys = position.taps(w_, 1);
    const ptrdiff_t first = position.place[2], stride = w_.stride[2], together = kPixels;
    const ptrdiff_t room = w_.input[2] + w_.before[2] - (w_.kernel[2] - 1) * w_.dilation[2] - 1;
    // Between these, every window lies inside the line.
    const ptrdiff_t low = greater(first, (w_.before[2] + stride - 1) / stride);
    const ptrdiff_t high = lesser(end, room < 0 ? 0 : room / stride + 1);
    const bool has_tiles = high - low >= together && channels_ >= kLanes;
    for (ptrdiff_t x = first; x < end;) {
      const bool is_tile = has_tiles && x >= low && x < high;
      x = is_tile ? lesser(x, high - together) : x;
      const Taps xs = taps_within(w_, 2, x, 0, w_.input[2]);
      float* to = out + size_t(x - first) * channels_;
      is_tile ? (this->*tile_)(position, ys, xs, to) : one_pixel(position, ys, xs, to);
      x += is_tile ? together : 1;
    }
  }

  const uint8_t* pixel(const Position& position, const Taps& ys, ptrdiff_t y, ptrdiff_t x) const {
    return row_of(job_.x, size_t(position.pixel(w_, 0, ys.origin + y * w_.dilation[1], x)));
  }

  // With a Width, each input is loaded once for all the taps that meet it.
  template <size_t Width, size_t Stride>
  QTOOL_NOINLINE void tile(const Position& position, const Taps& ys, const Taps& xs, float* out) const {
    const ptrdiff_t step = job_.x.stride[2], tap_step = job_.weights.stride[2] / 4;
    const ptrdiff_t line_step = step * w_.input[2] * w_.dilation[1], lines = ys.end - ys.first;
    const uint8_t* top = pixel(position, ys, ys.first, xs.origin);
    const float* first_weights = row_of<float>(job_.weights, size_t(ys.first * w_.kernel[2]));
    const size_t channels = channels_;
    for (size_t next = 0; next < channels; next += kLanes) {
      const size_t c = lesser(next, channels - kLanes);
      const float* weights = first_weights + c;
      F sums[kPixels];
      QTOOL_UNROLL
      for (size_t p = 0; p < kPixels; ++p) sums[p] = splat(0.f);
      for (ptrdiff_t y = 0; y < lines; ++y) {
        const uint8_t* line = top + y * line_step + c * sizeof(float);
        const auto input = [&](ptrdiff_t x) { return load(reinterpret_cast<const float*>(line + x * step)); };
        if constexpr (Width > 0) {
          F w[Width];
          QTOOL_UNROLL
          for (size_t k = 0; k < Width; ++k, weights += tap_step) w[k] = load(weights);
          QTOOL_UNROLL_WIDE
          for (size_t x = 0; x < (kPixels - 1) * Stride + Width; ++x, line += step) {
            const F value = input(0);
            QTOOL_UNROLL
            for (size_t p = 0; p < kPixels; ++p) {
              if (x - p * Stride < Width) sums[p] = fused(value, w[x - p * Stride], sums[p]);
            }
          }
        } else {
          for (ptrdiff_t k = 0; k < w_.kernel[2]; ++k, weights += tap_step) {
            QTOOL_UNROLL
            for (size_t p = 0; p < kPixels; ++p) {
              const ptrdiff_t x = ptrdiff_t(p) * w_.stride[2] + k * w_.dilation[2];
              sums[p] = fused(input(x), load(weights), sums[p]);
            }
          }
        }
      }
      QTOOL_UNROLL
      for (size_t p = 0; p < kPixels; ++p) store(out + p * channels + c, sums[p]);
    }
  }

  // It spills into the next pixel, which is written later.
  QTOOL_NOINLINE void one_pixel(const Position& position, const Taps& ys, const Taps& xs, float* out) const {
    for (size_t c = 0; c < channels_; c += kBlock) {
      Block sums = all(0.f);
      for (ptrdiff_t y = ys.first; y < ys.end; ++y) {
        for (ptrdiff_t k = xs.first; k < xs.end; ++k) {
          const uint8_t* x = pixel(position, ys, y, xs.origin + k * w_.dilation[2]);
          const float* weights = row_of<float>(job_.weights, size_t(y * w_.kernel[2] + k));
          const float* values = reinterpret_cast<const float*>(x) + c;
          // Later pixels may be read in passing, but nothing after the tensor's last.
          const size_t readable = x + (c + kBlock) * sizeof(float) <= end_ ? kBlock : channels_ - c;
          sums = fused(read(values, readable), block_at(weights + c), sums);
        }
      }
      put(out + c, sums);
    }
  }

  using Tile = void (FloatDepthwise::*)(const Position&, const Taps&, const Taps&, float*) const;

  Tile choose_tile() const {
    const ptrdiff_t width = w_.dilation[2] == 1 ? w_.kernel[2] : 0, stride = w_.stride[2];
    if (width == 3 && stride == 1) return &FloatDepthwise::tile<3, 1>;
    if (width == 3 && stride == 2) return &FloatDepthwise::tile<3, 2>;
    if (width == 5 && stride == 1) return &FloatDepthwise::tile<5, 1>;
    if (width == 5 && stride == 2) return &FloatDepthwise::tile<5, 2>;
    return &FloatDepthwise::tile<0, 0>;
  }

  const FloatConvJob& job_;
  const Window& w_;
  const size_t channels_, cuts_;
  Layout layout_;
  const Evaluator evaluator_;
  const Tile tile_ = choose_tile();
  // Only dense pixels are read in passing, since the gaps between others may be written meanwhile.
  const uint8_t* const end_ = job_.x.data + (size_t(job_.x.stride[2]) == channels_ * sizeof(float)
                                                 ? job_.x.shape[2] * channels_ * sizeof(float) : 0);
};

void float_conv(const FloatConvJob& job, Pool& pool) {
  job.depthwise ? FloatDepthwise(job).run(pool) : FloatConv(job).run(pool);
}
