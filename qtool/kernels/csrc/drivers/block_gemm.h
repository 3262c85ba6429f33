// Float rows times block-quantized weights. A task is a band of rows times a strip of columns.
// A thread quantizes a band for itself, so a single row needs no barrier before its product.

class BlockGemm {
 public:
  BlockGemm(const BlockGemmJob& job, size_t threads)
      : job_(job),
        weights_(*job.weights),
        rows_(job.x.shape[2]),
        depth_(weights_.padded_depth),
        tiles_(divide_up(rows_, kBlockTileRows)),
        bands_(count_bands(threads)),
        most_rows_(lesser(rows_, divide_up(tiles_, bands_) * kBlockTileRows)),
        totals_(layout_.add(most_rows_ * kStrip * 4)),
        codes_(layout_.add(most_rows_ * depth_)),
        notes_(layout_.add(most_rows_ * weights_.blocks * sizeof(BlockNote))),
        reals_(layout_.add((depth_ + kBlock) * 4)) {}

  void run(Pool& pool) const {
    // A single row of a narrow layer is over in microseconds, so its shares must be even.
    const bool halve = rows_ == 1 && divide_up(weights_.columns, kStrip) % thread_count(pool) != 0;
    const size_t strip = halve ? round_up(kStrip / 2, kBlockPanelColumns) : kStrip;
    const size_t strips = divide_up(weights_.columns, strip);
    parallel(pool, bands_ * strips, layout_.size, [&](size_t task, Worker& worker) {
      const size_t band = task / strips, first = task % strips * strip;
      const size_t row = band * tiles_ / bands_ * kBlockTileRows;
      const size_t count = lesser(rows_, (band + 1) * tiles_ / bands_ * kBlockTileRows) - row;
      for (size_t r = 0; worker.holds != band && r < count; ++r) {
        const size_t top = r - r % kBlockTileRows;
        quantize_row(row_of<float>(job_.x, row + r), tile_at(top, worker), r - top,
                     lesser(kBlockTileRows, count - top), at<float>(worker, reals_));
      }
      worker.holds = band;
      const size_t columns = lesser(strip, weights_.columns - first);
      multiply(count, first, columns, worker);
      finish(at<float>(worker, totals_), row, count, first, columns);
    });
  }

 private:
  // Taken over from Gemm, and not tuned apart from it.
  static constexpr size_t kBandBytes = 192 * 1024, kFewRows = 48, kManyRows = 144;

  size_t count_bands(size_t threads) const {
    const size_t most = lesser(kManyRows, kBandBytes / depth_);
    const size_t bands = divide_up(tiles_, greater<size_t>(most / kBlockTileRows, 4));
    const bool by_rows = rows_ >= threads * kFewRows || weights_.columns < threads * kStrip;
    return lesser(tiles_, by_rows ? round_up(bands, threads) : bands);
  }

  BlockRows tile_at(size_t row, const Worker& worker) const {
    return {at<int8_t>(worker, codes_) + row * depth_,
            at<BlockNote>(worker, notes_) + row * weights_.blocks};
  }

  // Fills row `r` of a tile of `height` rows.
  QTOOL_NOINLINE void quantize_row(const float* x, BlockRows tile, size_t r, size_t height,
                                   float* reals) const {
    const size_t given = weights_.depth, depth = depth_, size = weights_.block_size;
    for (size_t k = 0; k < given; k += kBlock) {
      put(reals + k, read(x + k, given - k) * block_at(job_.multiplier + k));
    }
    for (size_t k = given; k < depth; ++k) reals[k] = 0;
    const int zero = weights_.zero - weight_offset(weights_.bits);
    BlockNote* note = tile.notes + r;
    for (size_t first = 0; first < depth; first += size, note += height) {
      const size_t end = lesser(first + size, depth);
      F top = splat(0.f), sum = splat(0.f);
      for (size_t k = first; k < end; k += kLanes) top = at_least(magnitude(load(reals + k)), top);
      note->step = fold_max(top) / 127.f;
      const F divisor = splat(greater(note->step, FLT_MIN));
      for (size_t k = first; k < end; k += kLanes) {
        // Only NaN is out of range.
        const F steps = at_least(divide(load(reals + k), divisor), splat(-127.f));
        const F code = sub(add(steps, splat(kRounder)), splat(kRounder));
        store(reals + k, code);
        sum = add(sum, code);
      }
      const int32_t lacking = -int32_t(fold_sum(sum));
      note->start = weights_.zero_bytes ? lacking & 0xFFFF : lacking * zero;
    }
    const Narrower narrower({128, 0, 255, 0x80});
    constexpr size_t kPiece = greater(kBlock, kUnit);
    int8_t* to = tile.codes + r * kUnit;
    for (size_t k = 0; k < depth; k += kPiece) {
      uint8_t codes[kPiece];
      for (size_t i = 0; i < kPiece; i += kBlock) {
        write(codes + i, kBlock, block_at(reals + k + i), narrower);
      }
      for (size_t i = 0; i < kPiece && k + i < depth; i += kUnit) {
        memcpy(to + (k + i) * height, codes + i, kUnit);
      }
    }
  }

  void multiply(size_t rows, size_t first, size_t columns, const Worker& worker) const {
    const auto one_panel = weights_.bits == 4 ? block_panel<4> : block_panel<8>;
    for (size_t c = 0; c < columns; c += kBlockPanelColumns) {
      const uint8_t* panel =
          weights_.data + (first + c) / kBlockPanelColumns * weights_.panel_bytes;
      for (size_t r = 0; r < rows; r += kBlockTileRows) {
        one_panel(tile_at(r, worker), rows - r, weights_, panel,
                  at<float>(worker, totals_) + r * kStrip + c);
      }
    }
  }

  QTOOL_NOINLINE void finish(const float* totals, size_t row, size_t rows, size_t first,
                             size_t columns) const {
    const Epilogue& e = job_.epilogue;
    const RealWriter writer(e.out, e.quantizer);
    for (size_t r = row; r < row + rows; ++r, totals += kStrip) {
      uint8_t* out = row_of(e.out, r);
      const float* residual = e.residual.data ? row_of<float>(e.residual, r) + first : nullptr;
      for (size_t c = 0; c < columns; c += kBlock) {
        Block real = read(totals + c, columns - c) + block_at(e.float_bias + first + c);
        if (residual) real = real + read(residual + c, columns - c);
        if (e.gelu != Gelu::none) real = gelu(real, e.gelu);
        writer.write_at(out, first + c, columns - c, real, first + c);
      }
    }
  }

  const BlockGemmJob& job_;
  const PackedBlocks& weights_;
  const size_t rows_, depth_, tiles_, bands_, most_rows_;
  Layout layout_;
  const size_t totals_, codes_, notes_, reals_;
};

void block_gemm(const BlockGemmJob& job, Pool& pool) {
  BlockGemm(job, thread_count(pool)).run(pool);
}
