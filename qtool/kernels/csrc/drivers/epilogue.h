// Turns a strip of int32 sums, bias included, into a layer's output.

class Finisher {
 public:
  // For up to kStrip columns of one group.
  Finisher(const Epilogue& epilogue, float input_scale, size_t group, size_t first, size_t columns)
      : e_(epilogue),
        group_(group),
        first_(first),
        channel_(group * epilogue.group_step + first),
        columns_(columns) {
    for (size_t c = 0; c < columns; c += kBlock) {
      const Block step = all(input_scale) * block_at(e_.weight_scale + channel_ + c);
      put(multiplier_ + c, e_.kind == Epilogue::to_codes ? step / all(e_.output_scale) : step);
    }
  }

  void finish(const int32_t* sums, size_t row, size_t rows) const {
    if (e_.kind == Epilogue::to_int32) return to_int32(sums, row, rows);
    if (e_.kind == Epilogue::to_float) return to_float(sums, row, rows);
    e_.residual.data ? to_summed_codes(sums, row, rows) : to_codes(sums, row, rows);
    if (!e_.table) return;
    const Table table(e_.table);
    for (size_t r = 0; r < rows; ++r) {
      uint8_t* out = row_of(e_.out, row + r, group_) + first_;
      table.look_up(out, out, columns_);
    }
  }

 private:
  void to_int32(const int32_t* sums, size_t row, size_t rows) const {
    for (size_t r = 0; r < rows; ++r, sums += kStrip) {
      copy_short(row_of<int32_t>(e_.out, row + r, group_) + first_, sums, columns_);
    }
  }

  // Rows of so few vectors share a block. Returns how many rows are done.
  template <size_t Vectors>
  QTOOL_INLINE size_t rows_together(const int32_t* sums, const Block& multiplier, uint8_t* out,
                                    size_t rows, size_t left, const Narrower& narrower) const {
    constexpr size_t kRows = 4 / Vectors, kWidth = Vectors * kLanes;
    const ptrdiff_t stride = e_.out.stride[2];
    if (left != kWidth) return 0;
    for (size_t n = rows / kRows; n > 0; --n, sums += kRows * kStrip) {
      Block steps;
      QTOOL_UNROLL
      for (size_t i = 0; i < 4; ++i) {
        const I sum = load(sums + i / Vectors * kStrip + i % Vectors * kLanes);
        steps.v[i] = mul(qtool::to_float(sum), multiplier.v[i % Vectors]);
      }
      uint8_t codes[kBlock];
      write(codes, kBlock, steps, narrower);
      QTOOL_UNROLL
      for (size_t r = 0; r < kRows; ++r, out += stride) memcpy(out, codes + r * kWidth, kWidth);
    }
    return rows / kRows * kRows;
  }

  QTOOL_NOINLINE void to_codes(const int32_t* sums, size_t row, size_t rows) const {
    const Narrower narrower(e_.codes);
    const ptrdiff_t stride = e_.out.stride[2];
    for (size_t c = 0; c < columns_; c += kBlock) {
      const Block multiplier = block_at(multiplier_ + c);
      const size_t left = columns_ - c;
      uint8_t* out = row_of(e_.out, row, group_) + first_ + c;
      size_t r = 0;
      if (left <= kLanes) r = rows_together<1>(sums + c, multiplier, out, rows, left, narrower);
      else if (left <= 2 * kLanes) r = rows_together<2>(sums + c, multiplier, out, rows, left, narrower);
      for (; r < rows; ++r) {
        const Block steps = block_at(sums + r * kStrip + c) * multiplier;
        write(out + ptrdiff_t(r) * stride, left, steps, narrower);
      }
    }
  }

  QTOOL_NOINLINE void to_summed_codes(const int32_t* sums, size_t row, size_t rows) const {
    const Narrower narrower(e_.sum_codes);
    const Block low = all(float(e_.codes.low - e_.codes.zero));
    const Block high = all(float(e_.codes.high - e_.codes.zero));
    const Block own_ratio = all(e_.own_ratio), other_ratio = all(e_.residual_ratio);
    const uint8_t flip = flip_of(e_.residual);
    const Block other_zero = all(float(e_.residual_zero + flip));
    const size_t columns = columns_;
    for (size_t r = 0; r < rows; ++r, sums += kStrip) {
      uint8_t* out = row_of(e_.out, row + r, group_) + first_;
      const uint8_t* residual = row_of(e_.residual, row + r, group_) + first_;
      for (size_t c = 0; c < columns; c += kBlock) {
        const Block steps = block_at(sums + c) * block_at(multiplier_ + c);
        const Block own = rounded(at_most(at_least(steps, low), high)) * own_ratio;
        const Block other = (read(residual + c, columns - c, flip) - other_zero) * other_ratio;
        write(out + c, columns - c, own + other, narrower);
      }
    }
  }

  QTOOL_NOINLINE void to_float(const int32_t* sums, size_t row, size_t rows) const {
    const RealWriter writer(e_.out, e_.quantizer);
    const float* bias = e_.float_bias + channel_;
    const size_t columns = columns_;
    const Gelu kind = e_.gelu;
    for (size_t r = 0; r < rows; ++r, sums += kStrip) {
      uint8_t* out = row_of(e_.out, row + r, group_);
      const float* residual =
          e_.residual.data ? row_of<float>(e_.residual, row + r, group_) + first_ : nullptr;
      const Block step = all(e_.row_steps.data ? *row_of<float>(e_.row_steps, row + r) : 1.f);
      for (size_t c = 0; c < columns; c += kBlock) {
        Block real = block_at(sums + c) * block_at(multiplier_ + c) * step + block_at(bias + c);
        if (residual) real = real + read(residual + c, columns - c);
        if (kind != Gelu::none) real = gelu(real, kind);
        writer.write_at(out, first_ + c, columns - c, real, channel_ + c);
      }
    }
  }

  const Epilogue& e_;
  const size_t group_, first_, channel_, columns_;
  float multiplier_[kStrip];
};
