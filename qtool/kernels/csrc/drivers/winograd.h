// Exact integer Winograd F(4x4, 3x3): 36 products for 144 (see docs/kernels.md). Inputs and
// weights are transformed in int16, products summed modulo 2^32, and the factor 576 taken out at
// the end. Weights are transformed as they are needed, so they take no more memory.

QTOOL_INLINE I twice_words(I x) { return add_words(x, x); }
QTOOL_INLINE I twice(I x) { return add_int(x, x); }

// One side of B^T d B, in place. Values grow at most tenfold.
QTOOL_INLINE void transform_inputs(I* d, size_t s) {
  const I even = sub_words(d[4 * s], d[2 * s]), odd = sub_words(d[3 * s], d[s]);
  const I a = sub_words(d[4 * s], shift_words<2>(d[2 * s]));
  const I b = sub_words(d[3 * s], shift_words<2>(d[s]));
  d[0] = add_words(shift_words<2>(sub_words(d[0], d[2 * s])), even);
  d[5 * s] = sub_words(sub_words(d[5 * s], d[3 * s]), shift_words<2>(odd));
  d[s] = add_words(a, b);
  d[2 * s] = sub_words(a, b);
  d[3 * s] = add_words(even, twice_words(odd));
  d[4 * s] = sub_words(even, twice_words(odd));
}

// One side of G g G^T, with G's rows divided by 6, -4, -4, 1, 1 and 6 to leave small integers.
template <class Put>
QTOOL_INLINE void transform_weights(I a, I b, I c, const Put& put) {
  const I ends = add_words(a, c), weighted = add_words(a, shift_words<2>(c));
  put(0, a);
  put(1, add_words(ends, b));
  put(2, sub_words(ends, b));
  put(3, add_words(weighted, twice_words(b)));
  put(4, sub_words(weighted, twice_words(b)));
  put(5, c);
}

// One side of A^T m A, which puts those factors back: the results are 24 times too large.
template <class Put>
QTOOL_INLINE void transform_sums(const I* m, size_t s, const Put& put) {
  const I a = add_int(m[s], m[2 * s]), b = sub_int(m[s], m[2 * s]);
  const I c = add_int(m[3 * s], m[4 * s]), d = twice(sub_int(m[3 * s], m[4 * s]));
  const I first = twice(sub_int(add_int(m[0], twice(m[0])), twice(a)));
  const I last = twice(add_int(m[5 * s], twice(m[5 * s])));
  put(0, add_int(first, c));
  put(1, sub_int(d, shift_left<2>(b)));
  put(2, shift_left<2>(sub_int(c, a)));
  put(3, shift_left<2>(add_int(sub_int(d, b), last)));
}

class Winograd {
 public:
  // Whether no centred sum can reach 2^25.
  static bool is_exact_for(const PackedWeights& weights) {
    const size_t depth = weights.padded_depth, columns = weights.groups * weights.padded_columns;
    if (depth >> 23) return false;  // the totals below could wrap
    for (size_t c = 0; c < columns; c += kLanes) {
      const int8_t* panel = weights.values + (c - c % kPanelColumns) * depth;
      I total = splat_int(0);
      for (size_t step = 0; step < depth / kStep; ++step) {
        const I sizes = byte_magnitudes(weights_at(panel, step, c % kPanelColumns / kLanes));
        const I pairs = byte_pair_dot(sizes, splat_int(0x01010101));
        total = add_int(total, pair_dot(pairs, splat_int(0x10001)));
      }
      int32_t totals[kLanes];
      store(totals, total);
      for (const int32_t own : totals) {
        if (own > (1 << 25) / 255) return false;
      }
    }
    return true;
  }

  static bool suits(const GemmJob& job) {
    const Window& w = job.window;
    const PackedWeights& weights = *job.weights;
    if (!job.windowed || job.weight_zero || !weights.small_sums || job.x.shape[3] % kStep)
      return false;
    if (w.input[0] != 1 || w.output[0] != 1 || w.kernel[0] != 1 || w.before[0] != 0) return false;
    for (int axis = 1; axis < 3; ++axis) {
      if (w.kernel[axis] != 3 || w.stride[axis] != 1 || w.dilation[axis] != 1) return false;
    }
    // Vector instructions for one pair of channels, counted both ways.
    const double tiles = double(count_tiles(job)), channels = double(job.x.shape[3]);
    const double per_tile =
        4.5 + 11 / lesser(tiles, double(kMostTiles)) + 30 / channels + 12 / double(weights.columns);
#ifdef QTOOL_VNNI
    const double per_pixel = 0.47;  // the point at which both took as long, on an AMD EPYC (Zen 5)
#else
    const double per_pixel = weights.pair_safe ? 0.58 : 1.2;  // on an Intel Skylake
#endif
    return tiles * per_tile < double(job.epilogue.out.shape[2]) * per_pixel;
  }

  Winograd(const GemmJob& job, size_t threads)
      : job_(job),
        w_(job.window),
        input_(resolve(job.input, job.x)),
        channels_(job.x.shape[3]),
        slices_(divide_up(channels_, kSlice)),
        across_(divide_up(size_t(w_.output[2]), 4)),
        down_(divide_up(size_t(w_.output[1]), 4)),
        tiles_(count_tiles(job)),
        blocks_(tiles_ > kMostTiles ? lesser(round_up(divide_up(tiles_, kMostTiles), threads),
                                             tiles_ / (kMostTiles / 2))
                                    : 1),
        input_plane_(divide_up(tiles_, blocks_) * kPairs + kSkew),
        product_plane_(divide_up(tiles_, blocks_) * kColumns + kSkew),
        inputs_(layout_.add(slices_ * 36 * input_plane_ * 4)),
        weights_(layout_.add(36 * kWeightPlane * 4)),
        products_(layout_.add(36 * product_plane_ * 4)),
        sums_(layout_.add(16 * kRun * kStrip * 4)) {}

  void run(Pool& pool) const {
    const PackedWeights& weights = *job_.weights;
    const size_t strips = divide_up(weights.columns, kColumns);
    parallel(pool, weights.groups * blocks_ * strips, layout_.size,
             [&](size_t task, Worker& worker) {
               const size_t group = task / strips / blocks_, block = task / strips % blocks_;
               const size_t tile = block * tiles_ / blocks_,
                            count = (block + 1) * tiles_ / blocks_ - tile;
               for (size_t t = 0; t < count && worker.holds != task / strips; ++t) {
                 read_tile(group, locate(tile + t), at<int32_t>(worker, inputs_) + t * kPairs);
               }
               worker.holds = task / strips;
               const size_t first = task % strips * kColumns;
               const size_t columns = lesser(kColumns, weights.columns - first);
               for (size_t c = 0; c < columns; c += kPanelColumns) {
                 const size_t packed = group * weights.padded_columns + first + c;
                 multiply(weights.values + packed * weights.padded_depth, count, c, worker);
               }
               write_tiles(group, tile, count, first, columns, worker);
             });
  }

 private:
  static constexpr size_t kMostTiles = 30;
  static constexpr size_t kSlice = 64, kPairs = kSlice / 2;  // channels multiplied at a time
  static constexpr size_t kColumns = greater(kBlock, kPanelColumns);
  static constexpr size_t kSkew = 16;  // keeps the 36 planes in different cache sets
  static constexpr size_t kWeightPlane = kPairs * kPanelColumns + kSkew;
  static constexpr size_t kRun = 4;  // tiles finished together

  struct Corner {
    ptrdiff_t image, y, x;
  };

  static size_t count_tiles(const GemmJob& job) {
    const size_t height = size_t(job.window.output[1]), width = size_t(job.window.output[2]);
    return job.epilogue.out.shape[2] / (height * width) * divide_up(height, 4) *
           divide_up(width, 4);
  }

  Corner locate(size_t tile) const {
    return {ptrdiff_t(tile / across_ / down_), ptrdiff_t(tile / across_ % down_ * 4),
            ptrdiff_t(tile % across_ * 4)};
  }

  // A slice of channels becomes its even bytes as pairs, then its odd bytes.
  QTOOL_NOINLINE void read_tile(size_t group, const Corner& corner, int32_t* inputs) const {
    const uint8_t* pixels[36];
    for (ptrdiff_t i = 0; i < 6; ++i) {
      const ptrdiff_t y = corner.y - w_.before[1] + i, x = corner.x - w_.before[2];
      const size_t width = y >= 0 && y < w_.input[1] ? size_t(w_.input[2]) : 0;
      const ptrdiff_t line = (corner.image * w_.input[1] + y) * w_.input[2] + x;
      for (ptrdiff_t j = 0; j < 6; ++j) {
        pixels[6 * i + j] =
            size_t(x + j) < width ? row_of(job_.x, size_t(line + j), group) : nullptr;
      }
    }
    const I flip = splat_int(int32_t(flip_of(job_.x) * 0x01010101u));
    const I zero = splat_int(input_.zero * 0x10001);
    const size_t plane = input_plane_, channels = channels_;
    for (size_t c = 0; c < channels; c += kBlock) {
      I d[2][36];
      for (size_t i = 0; i < 36; ++i) {
        d[0][i] = d[1][i] = splat_int(0);
        if (!pixels[i]) continue;
        alignas(4) uint8_t spare[kBlock];
        const uint8_t* x = whole(pixels[i] + c, channels - c, spare);
        const I codes = exclusive_or(load(reinterpret_cast<const int32_t*>(x)), flip);
        d[0][i] = sub_words(even_unsigned(codes), zero);
        d[1][i] = sub_words(odd_unsigned(codes), zero);
      }
      for (size_t half = 0; half < 2; ++half) {
        int32_t* to = inputs + c / kSlice * 36 * plane + c % kSlice / 4 + half * kPairs / 2;
        for (size_t j = 0; j < 6; ++j) transform_inputs(d[half] + j, 6);
        for (size_t i = 0; i < 36; i += 6) {
          I row[6];
          QTOOL_UNROLL
          for (size_t j = 0; j < 6; ++j) row[j] = d[half][i + j];
          transform_inputs(row, 1);
          QTOOL_UNROLL
          for (size_t j = 0; j < 6; ++j, to += plane) store(to, row[j]);
        }
      }
    }
  }

  // One step of a panel gives two rows of each plane: its even bytes', then its odd bytes'.
  QTOOL_NOINLINE void read_weights(const int8_t* slice, size_t steps, int32_t* to) const {
    const size_t tap = channels_ / kStep;
    for (size_t i = 0; i < 2 * steps * kAcross; ++i, to += kLanes) {
      const size_t step = i / kAcross / 2;
      const auto weight = [&](size_t t) {
        const I bytes = weights_at(slice, t * tap + step, i % kAcross);
        return i / kAcross % 2 ? odd_signed(bytes) : even_signed(bytes);
      };
      I half[6][3];
      QTOOL_UNROLL
      for (size_t x = 0; x < 3; ++x) {
        transform_weights(weight(x), weight(3 + x), weight(6 + x),
                          [&](size_t y, I v) { half[y][x] = v; });
      }
      QTOOL_UNROLL
      for (size_t y = 0; y < 6; ++y) {
        transform_weights(half[y][0], half[y][1], half[y][2],
                          [&](size_t x, I v) { store(to + (6 * y + x) * kWeightPlane, v); });
      }
    }
  }

  template <size_t N>
  QTOOL_INLINE static void multiply_tiles(const int32_t* x, const int32_t* w, size_t steps,
                                          bool opens, int32_t* out) {
    Ints sums[N][kAcross];
    QTOOL_UNROLL
    for (size_t i = 0; i < N * kAcross; ++i) {
      const size_t r = i / kAcross, j = i % kAcross;
      sums[r][j] = Ints(opens ? splat_int(0) : load(out + r * kColumns + j * kLanes));
    }
    for (const int32_t* end = x + steps; x != end; ++x, w += 2 * kPanelColumns) {
      QTOOL_UNROLL
      for (size_t i = 0; i < 2 * N; ++i) {
        const size_t half = i / N, r = i % N;
        const I pair = splat_int(x[r * kPairs + half * kPairs / 2]);
        QTOOL_UNROLL
        for (size_t j = 0; j < kAcross; ++j) {
          sums[r][j] = add_pair_dot(sums[r][j], pair, load(w + half * kPanelColumns + j * kLanes));
        }
      }
    }
    QTOOL_UNROLL
    for (size_t i = 0; i < N * kAcross; ++i) {
      store(out + i / kAcross * kColumns + i % kAcross * kLanes, I(sums[i / kAcross][i % kAcross]));
    }
  }

  QTOOL_NOINLINE void multiply(const int8_t* panel, size_t tiles, size_t column,
                               const Worker& worker) const {
    int32_t* weights = at<int32_t>(worker, weights_);
    const size_t panel_bytes = job_.weights->padded_depth * kPanelColumns;
    const size_t lines = divide_up(panel_bytes, slices_ * 36 * 64);
    uintptr_t ahead = reinterpret_cast<uintptr_t>(panel + panel_bytes);
    const size_t height = divide_up(tiles, divide_up(tiles, kTileRows));
    for (size_t slice = 0; slice < slices_; ++slice) {
      const size_t steps = lesser(kSlice, channels_ - slice * kSlice) / kStep;
      read_weights(panel + slice * kSlice * kPanelColumns, steps, weights);
      for (size_t plane = 0; plane < 36; ++plane) {
        for (size_t i = 0; i < lines; ++i, ahead += 64) prefetch(ahead);
        const int32_t* x = at<int32_t>(worker, inputs_) + (slice * 36 + plane) * input_plane_;
        int32_t* out = at<int32_t>(worker, products_) + plane * product_plane_ + column;
        for (size_t t = 0; t < tiles; t += height) {
          with_count<kTileRows>(lesser(height, tiles - t), [&](auto n) {
            multiply_tiles<decltype(n)::value>(x + t * kPairs, weights + plane * kWeightPlane,
                                               steps, slice == 0, out + t * kColumns);
          });
        }
      }
    }
  }

  // Writes 4x4 sums, with lines kRun tiles apart.
  QTOOL_NOINLINE void sum_tile(const int32_t* products, const int32_t* bias, size_t columns,
                               int32_t* sums) const {
    const I inverse_of_nine = splat_int(0x38E38E39);
    const size_t plane = product_plane_;
    for (size_t c = 0; c < columns; c += kLanes) {
      I half[4][6];
      const int32_t* from = products + c;
      for (size_t y = 0; y < 6; ++y) {
        I row[6];
        QTOOL_UNROLL
        for (size_t x = 0; x < 6; ++x, from += plane) row[x] = load(from);
        transform_sums(row, 1, [&](size_t x, I v) { half[x][y] = v; });
      }
      const I start = load(bias + c);
      for (size_t x = 0; x < 4; ++x) {
        transform_sums(half[x], 1, [&](size_t y, I v) {
          const I exact = shift_right<6>(mul_int(v, inverse_of_nine));
          store(sums + (y * 4 * kRun + x) * kStrip + c, add_int(exact, start));
        });
      }
    }
  }

  void write_tiles(size_t group, size_t tile, size_t count, size_t first, size_t columns,
                   const Worker& worker) const {
    const Finisher finisher(job_.epilogue, input_.scale, group, first, columns);
    const int32_t* bias = job_.epilogue.bias + group * job_.epilogue.group_step + first;
    int32_t* sums = at<int32_t>(worker, sums_);
    for (size_t t = 0; t < count;) {
      const Corner corner = locate(tile + t);
      const size_t run = lesser(lesser(kRun, count - t), across_ - size_t(corner.x) / 4);
      for (size_t i = 0; i < run; ++i, ++t) {
        sum_tile(at<int32_t>(worker, products_) + t * kColumns, bias, columns,
                 sums + 4 * i * kStrip);
      }
      for (ptrdiff_t y = 0; y < lesser<ptrdiff_t>(4, w_.output[1] - corner.y); ++y) {
        const ptrdiff_t row =
            (corner.image * w_.output[1] + corner.y + y) * w_.output[2] + corner.x;
        finisher.finish(sums + size_t(y) * 4 * kRun * kStrip, size_t(row),
                        lesser(4 * run, size_t(w_.output[2] - corner.x)));
      }
    }
  }

  const GemmJob& job_;
  const Window& w_;
  const Params input_;
  const size_t channels_, slices_, across_, down_, tiles_, blocks_, input_plane_, product_plane_;
  Layout layout_;
  const size_t inputs_, weights_, products_, sums_;
};
