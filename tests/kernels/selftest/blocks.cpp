// The product with block-quantized weights, and their packing.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "block_weights.h"
#include "trial.h"

namespace qtool::selftest {
namespace {

// [columns, count], which may be stored the other way round.
View matrix(Trial& t, Type type, size_t columns, size_t count) {
  if (t.one_in(2)) return t.tensor(type, {1, 1, columns, count});
  View view = t.tensor(type, {1, 1, count, columns});
  std::swap(view.shape[2], view.shape[3]);
  std::swap(view.stride[2], view.stride[3]);
  return view;
}

BlockSource draw_source(Trial& t) {
  BlockSource s{};
  s.bits = t.pick({4, 4, 8});
  s.paired = s.bits == 4 && t.one_in(2);
  s.block_size = t.pick<size_t>({16, 32, 32, 64, 128, 256});
  s.depth = t.one_in(4) ? 300 : t.size();
  const size_t columns = t.size(), blocks = (s.depth + s.block_size - 1) / s.block_size;
  const Type type = t.byte_type();
  s.codes = matrix(t, type, columns, s.paired ? (s.depth + 1) / 2 : s.depth);
  const int same = t.pick({-1, -1, -1, 0, 0x77, 0x80, 0xFF});
  each_place(s.codes, [&](Place p) {
    *address(s.codes, p) = uint8_t(same < 0 ? t.between(0, 255) : same);
  });
  s.zero = t.zero_point(type);
  if (t.one_in(2)) {
    s.zeros = matrix(t, type, columns, blocks);
    each_place(s.zeros, [&](Place p) { *address(s.zeros, p) = uint8_t(t.between(0, 255)); });
  }
  s.scales = matrix(t, Type::f32, columns, blocks);
  const int exponent = t.pick({-24, -16, -16, 0, 0});  // the first gives subnormal float16
  each_place(s.scales, [&](Place p) {
    const float scale = exponent ? std::ldexp(float(t.between(-2048, 2048)), exponent)
                                 : t.real(-0.02f, 0.02f);
    std::memcpy(address(s.scales, p), &scale, sizeof scale);
  });
  return s;
}

// A code's value, raised so that the lowest is 0.
int level(const BlockSource& s, int64_t byte) {
  const int count = 1 << s.bits;
  return (int(byte & (count - 1)) + (s.codes.type == Type::s8 ? count / 2 : 0)) % count;
}

int level_at(const BlockSource& s, size_t column, size_t k) {
  const uint8_t byte = *address(s.codes, {0, column, s.paired ? k / 2 : k});
  return level(s, s.paired && k % 2 ? byte >> 4 : byte);
}

float plain_product(const BlockGemmJob& job, const BlockSource& s, size_t row, size_t column) {
  const auto input = [&](size_t k) { return real_at(job.x, {0, row, k}) * job.multiplier[k]; };
  float total = 0;
  for (size_t first = 0; first < s.depth; first += s.block_size) {
    const size_t end = std::min(first + s.block_size, s.depth);
    const Place block{0, column, first / s.block_size};
    float top = 0;
    for (size_t k = first; k < end; ++k) top = std::fmax(top, std::fabs(input(k)));
    const float step = top / 127;
    const int zero = level(s, s.zeros.data ? integer_at(s.zeros, block) : s.zero);
    int sum = 0;
    for (size_t k = first; k < end; ++k) {
      const float code = std::nearbyint(std::fmax(input(k) / std::max(step, FLT_MIN), -127.f));
      sum += int(code) * (level_at(s, column, k) - zero);
    }
    // Some C libraries get fmaf wrong. No seed here lands where a double would round differently.
    total = float(double(sum) * (step * real_at(s.scales, block)) + total);
  }
  return total;
}

}  // namespace

void block_gemm(Trial& t) {
  const BlockSource source = draw_source(t);
  PackedBlocks weights{};
  weights.data = t.array<uint8_t>(lay_out(weights, source, t.isa.block_panel_columns));
  pack_blocks(weights, source, t.pool);
  uint8_t* codes = t.array<uint8_t>(source.depth);
  for (size_t column = 0; column < weights.columns; ++column) {
    unpack_column(weights, column, codes);
    for (size_t k = 0; k < source.depth; ++k) t.expect(codes[k] == level_at(source, column, k));
  }

  const size_t rows = t.one_in(20) ? 150 : t.size(17);
  const Shape shape{1, 1, rows, weights.columns};
  BlockGemmJob job{};
  job.weights = &weights;
  job.x = t.reals({1, 1, rows, source.depth}, 3, t.one_in(8));
  job.multiplier = t.floats(source.depth, 0.5f, 2.f);
  if (t.one_in(5)) {  // every code is 127, which gives the largest sums
    const float one = 1;
    each_place(job.x, [&](Place p) { std::memcpy(address(job.x, p), &one, sizeof one); });
    job.multiplier = t.floats(source.depth, 1, 1);
  }
  Epilogue& e = job.epilogue;
  e.kind = Epilogue::to_float;
  e.out = t.output(t.one_in(4) ? t.byte_type() : Type::f32, shape);
  if (t.one_in(2)) e.residual = t.reals(shape, 3);
  e.float_bias = t.floats(shape.columns, -1, 1);
  e.gelu = t.pick({Gelu::none, Gelu::none, Gelu::none, Gelu::erf});
  e.quantizer = t.quantizer(e.out.type, shape.columns);
  t.isa.block_gemm(job, t.pool);
  if (!t.against_loops || e.gelu != Gelu::none) return;
  each_place(e.out, [&](Place place) {
    float real = plain_product(job, source, place.row, place.column) + e.float_bias[place.column];
    if (e.residual.data) real += real_at(e.residual, place);
    t.expect_real(e.out, place, real, e.quantizer);
  });
}

}  // namespace qtool::selftest
