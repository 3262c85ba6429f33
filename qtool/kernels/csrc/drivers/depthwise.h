// Depthwise convolution. A tile of the input is first centred and widened to int16 pairs of
// horizontal neighbours, padding included; then one multiply-add does two taps with no edge cases.

class Depthwise {
 public:
  explicit Depthwise(const DepthwiseJob& job)
      : job_(job),
        w_(job.window),
        input_(resolve(job.input, job.x)),
        pairs_((w_.kernel[2] + 1) / 2),
        skip_(w_.stride[2] % 2 == 0 ? 2 : 1),
        tile_height_(even_cut(w_.output[1], w_.stride[1] == 1 ? 8 : 4)),
        tile_width_(even_cut(w_.output[2], kTileWidth)),
        staged_width_(staged_columns(tile_width_)),
        staged_(layout_.add(size_t(staged_rows(tile_height_) * staged_width_) * kBlock * 4)),
        sums_(layout_.add(size_t(tile_height_ * tile_width_) * kStrip * 4)),
        taps_(layout_.add(size_t(w_.kernel[1] * pairs_) * sizeof(ptrdiff_t))) {}

  void run(Pool& pool) const {
    const size_t channels = job_.x.shape[3];
    const size_t images = job_.epilogue.out.shape[2] / size_t(w_.output[1] * w_.output[2]);
    const size_t down = divide_up(size_t(w_.output[1]), size_t(tile_height_));
    const size_t across = divide_up(size_t(w_.output[2]), size_t(tile_width_));
    const size_t strips = divide_up(channels, kStrip);
    parallel(pool, images * down * across * strips, layout_.size, [&](size_t task, Worker& worker) {
      if (worker.holds == kNothing) list_taps(at<ptrdiff_t>(worker, taps_));
      worker.holds = 0;
      const size_t tile = task / strips, first = task % strips * kStrip;
      Tile t{ptrdiff_t(tile / across / down), ptrdiff_t(tile / across % down) * tile_height_,
             ptrdiff_t(tile % across) * tile_width_, 0, 0};
      t.height = lesser(tile_height_, w_.output[1] - t.y);
      t.width = lesser(tile_width_, w_.output[2] - t.x);
      compute(t, first, lesser(kStrip, channels - first), worker);
    });
  }

 private:
  static constexpr ptrdiff_t kPixels = 8, kTileWidth = 2 * kPixels;

  struct Tile {
    ptrdiff_t image, y, x, height, width;
  };

  static ptrdiff_t even_cut(ptrdiff_t size, ptrdiff_t most) {
    return ptrdiff_t(divide_up(size_t(size), divide_up(size_t(size), size_t(most))));
  }
  ptrdiff_t staged_rows(ptrdiff_t height) const {
    return (height - 1) * w_.stride[1] + (w_.kernel[1] - 1) * w_.dilation[1] + 1;
  }
  ptrdiff_t staged_columns(ptrdiff_t width) const {
    return ((width - 1) * w_.stride[2] + (pairs_ - 1) * 2 * w_.dilation[2]) / skip_ + 1;
  }

  // Where each pair of taps is staged, from an output's first.
  void list_taps(ptrdiff_t* taps) const {
    for (ptrdiff_t y = 0; y < w_.kernel[1]; ++y) {
      for (ptrdiff_t pair = 0; pair < pairs_; ++pair) {
        const ptrdiff_t x = pair * 2 * w_.dilation[2] / skip_;
        *taps++ = (y * w_.dilation[1] * staged_width_ + x) * ptrdiff_t(kBlock);
      }
    }
  }

  void compute(const Tile& t, size_t first, size_t count, const Worker& worker) const {
    int32_t *staged = at<int32_t>(worker, staged_), *sums = at<int32_t>(worker, sums_);
    const Finisher finisher(job_.epilogue, input_.scale, 0, first, count);
    // Pixels go together only where their inputs are staged side by side.
    const ptrdiff_t step = w_.stride[2] / skip_;
    const ptrdiff_t together = step > 1 ? 1 : t.width > kPixels ? (t.width + 1) / 2 : t.width;
    for (size_t c = 0; c < count; c += kBlock) {
      const size_t left = lesser(kBlock, count - c);
      // A last, partial block reaches back over channels that are done, if there are any.
      const size_t back = first + c >= kBlock ? (kBlock - left) / kLanes * kLanes : 0;
      stage(t, first + c - back, left + back, staged);
      for (ptrdiff_t x = 0; x < t.width; x += together) {
        with_count<kPixels>(size_t(lesser(together, t.width - x)), [&](auto n) {
          accumulate<decltype(n)::value>(t, staged + size_t(x * step) * kBlock + back,
                                         at<ptrdiff_t>(worker, taps_), first + c, left,
                                         sums + size_t(x) * kStrip + c);
        });
      }
    }
    for (ptrdiff_t y = 0; y < t.height; ++y) {
      const ptrdiff_t row = (t.image * w_.output[1] + t.y + y) * w_.output[2] + t.x;
      finisher.finish(sums + size_t(y * t.width) * kStrip, size_t(row), size_t(t.width));
    }
  }

  QTOOL_NOINLINE void stage(const Tile& t, size_t channel, size_t left, int32_t* staged) const {
    const uint8_t flip = flip_of(job_.x);
    uint8_t padding[kBlock];
    memset(padding, input_.zero ^ flip, kBlock);
    const Pairer pairer(flip, input_.zero);
    const ptrdiff_t rows = staged_rows(t.height), columns = staged_columns(t.width);
    const ptrdiff_t stride = job_.x.stride[2], gap = w_.dilation[2], skip = skip_;
    for (ptrdiff_t r = 0; r < rows; ++r) {
      const ptrdiff_t y = t.y * w_.stride[1] - w_.before[1] + r;
      const size_t width = y >= 0 && y < w_.input[1] ? size_t(w_.input[2]) : 0;
      const size_t line = width ? size_t(t.image * w_.input[1] + y) * width : 0;
      const uint8_t* pixels = row_of(job_.x, line) + channel;
      int32_t* to = staged + size_t(r * staged_width_) * kBlock;
      ptrdiff_t x = t.x * w_.stride[2] - w_.before[2];
      const ptrdiff_t end = x + columns * skip;
      // A partial block reads on into the next pixels, where the tensor has some.
      const size_t channels = job_.x.shape[3], after = (job_.x.shape[2] - line - width) * channels;
      const bool is_readable = left == kBlock || (size_t(stride) == channels && after >= kBlock);
      const ptrdiff_t inside = is_readable ? lesser(end, ptrdiff_t(width) - gap) : 0;
      while (x < end) {
        for (; x >= 0 && x < inside; x += skip, to += kBlock) {
          pairer.store(to, pixels + x * stride, pixels + (x + gap) * stride);
        }
        if (x >= end) break;
        alignas(4) uint8_t spare[2][kBlock];
        const uint8_t* own = size_t(x) < width ? pixels + x * stride : padding;
        const uint8_t* next = size_t(x + gap) < width ? pixels + (x + gap) * stride : padding;
        pairer.store(to, whole(own, left, spare[0]), whole(next, left, spare[1]));
        x += skip, to += kBlock;
      }
    }
  }

  template <size_t Pixels>
  QTOOL_NOINLINE void accumulate(const Tile& t, const int32_t* staged, const ptrdiff_t* taps,
                                 size_t channel, size_t count, int32_t* out) const {
    const size_t line = size_t(w_.stride[1] * staged_width_) * kBlock;
    const size_t out_line = size_t(t.width) * kStrip, weight_stride = job_.weight_stride;
    const ptrdiff_t* end = taps + w_.kernel[1] * pairs_;
    const int32_t *bias = job_.epilogue.bias + channel, *first = job_.weights + channel;
    for (ptrdiff_t y = t.height; y > 0; --y, staged += line, out += out_line) {
      for (size_t c = 0; c < count; c += kLanes) {
        Ints sums[Pixels];
        QTOOL_UNROLL
        for (size_t p = 0; p < Pixels; ++p) sums[p] = Ints(load(bias + c));
        const int32_t* weights = first + c;
        const ptrdiff_t* tap = taps;
        do {
          const int32_t* x = staged + c + *tap;
          const I weight = load(weights);
          weights += weight_stride;
          QTOOL_UNROLL
          for (size_t p = 0; p < Pixels; ++p) {
            sums[p] = add_pair_dot(sums[p], weight, load(x + p * kBlock));
          }
        } while (++tap != end);
        QTOOL_UNROLL
        for (size_t p = 0; p < Pixels; ++p) store(out + p * kStrip + c, I(sums[p]));
      }
    }
  }

  const DepthwiseJob& job_;
  const Window& w_;
  const Params input_;
  const ptrdiff_t pairs_;
  const ptrdiff_t skip_;  // with an even stride, no pair starts on an odd column
  const ptrdiff_t tile_height_, tile_width_, staged_width_;
  Layout layout_;
  const size_t staged_, sums_, taps_;
};

void depthwise(const DepthwiseJob& job, Pool& pool) { Depthwise(job).run(pool); }
