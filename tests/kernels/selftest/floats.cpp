// Float kernels. Every path must give the scalar path's bits, which the Python tests tie to the
// NumPy reference.
#include <cmath>
#include <cstring>

#include "trial.h"

namespace qtool::selftest {
namespace {

Shape any_rows(Trial& t) { return {1, 1, t.size(65), t.pick<size_t>({t.size(), t.size(), 200})}; }
Type any_real(Trial& t) { return t.one_in(2) ? Type::f32 : t.byte_type(); }

// Zeros with no gaps, as the panels of a cache are.
View dense(Trial& t, Shape shape) {
  const size_t count = shape.batch * shape.matrices * shape.rows * shape.columns;
  float* data = t.array<float>(count);
  std::memset(data, 0, count * sizeof(float));
  const ptrdiff_t row = ptrdiff_t(4 * shape.columns), matrix = row * ptrdiff_t(shape.rows);
  return {reinterpret_cast<uint8_t*>(data),
          Type::f32,
          {shape.batch, shape.matrices, shape.rows, shape.columns},
          {matrix * ptrdiff_t(shape.matrices), matrix, row, 4}};
}

size_t panels_for(size_t count) { return (count + kCachePanel - 1) / kCachePanel; }

View weight_panels(Trial& t, size_t depth, size_t columns) {
  const View panels = dense(t, {1, panels_for(columns), depth, kCachePanel});
  each_place(panels, [&](Place place) {
    const float weight = t.real(-1, 1);
    std::memcpy(address(panels, place), &weight, sizeof weight);
  });
  return panels;
}

}  // namespace

void activation(Trial& t) {
  const Shape shape = any_rows(t);
  ConvertJob job{};
  job.x = t.reals(shape, t.pick({1.f, 8.f, 100.f}), true);
  job.out = t.output(any_real(t), shape);
  job.gelu = t.pick({Gelu::erf, Gelu::tanh, Gelu::none});
  job.sigmoid = job.gelu == Gelu::none;
  job.quantizer = t.quantizer(job.out.type, shape.columns);
  t.isa.convert(job, t.pool);
}

void layer_norm(Trial& t) {
  const Shape shape = any_rows(t);
  LayerNormJob job{};
  job.x = t.reals(shape, 5, t.one_in(4));
  if (t.one_in(2)) job.residual = t.reals(shape, 5);
  if (t.one_in(2)) job.total = t.output(Type::f32, shape);
  if (t.one_in(2)) job.codes = t.output(t.byte_type(), shape);
  if (job.codes.data) job.quantizer = t.quantizer(job.codes.type, shape.columns);
  if (!job.codes.data || t.one_in(2)) job.out = t.output(Type::f32, shape);
  job.gamma = t.floats(shape.columns, -2, 2), job.beta = t.floats(shape.columns, -1, 1);
  job.epsilon = 1e-5f;
  job.uncentred = t.one_in(3);
  t.isa.layer_norm(job, t.pool);
}

void softmax(Trial& t) {
  const Shape shape = any_rows(t);
  const float spread = t.pick({1.f, 8.f, 100.f});
  t.isa.softmax({t.reals(shape, spread, t.one_in(4)), t.output(Type::f32, shape)}, t.pool);
}

void attention(Trial& t) {
  const size_t batch = t.size(2), heads = t.size(2), queries = t.size(65), keys = t.size(65);
  const size_t depth = t.size(33), width = t.size(65);
  AttentionJob job{};
  job.q = t.reals({batch, heads, queries, depth}, 2);
  job.k = t.reals({batch, heads, keys, depth}, 2);
  job.v = t.reals({batch, heads, keys, width}, 2);
  if (!t.one_in(3)) {
    const float hidden = t.pick({-HUGE_VALF, -3.4e38f, -10000.f});
    job.mask = t.tensor(Type::f32, {batch, heads, queries, keys});
    each_place(job.mask, [&](Place place) {
      const float offset = t.one_in(3) ? hidden : 0;
      std::memcpy(address(job.mask, place), &offset, sizeof offset);
    });
    if (t.one_in(2)) job.mask.stride[2] = 0;
  }
  job.scale = 1 / std::sqrt(float(depth));
  job.out = t.output(any_real(t), {batch, heads, queries, width});
  job.quantizer = t.quantizer(job.out.type, heads * width);
  t.isa.attention(job, t.pool);
}

void cached_attention(Trial& t) {
  const size_t shared = t.size(2), heads = shared * t.size(5), tokens = t.size(33), past = t.size();
  const size_t depth = t.size(33), width = t.size(65), panels = panels_for(past + tokens);
  FillCacheJob fill{};
  fill.k = t.reals({1, shared, past, depth}, 2);
  fill.v = t.reals({1, shared, past, width}, 2);
  if (t.one_in(2)) fill.k_copy = t.output(Type::f32, {1, shared, past, depth});
  if (t.one_in(2)) fill.v_copy = t.output(Type::f32, {1, shared, past, width});
  fill.keys = dense(t, {shared, panels, depth, kCachePanel});
  fill.values = dense(t, {1, shared, panels * kCachePanel, panels_for(width) * kCachePanel});
  t.isa.fill_cache(fill, t.pool);
  const int64_t span[] = {int64_t(past), int64_t(tokens)};
  CachedAttentionJob job{};
  job.q = t.reals({1, tokens, heads, depth}, 2);
  job.k = t.reals({1, tokens, shared, depth}, 2);
  job.v = t.reals({1, tokens, shared, width}, 2, t.one_in(4));
  job.out = t.output(Type::f32, {1, tokens, heads, width});
  job.keys = fill.keys, job.values = fill.values, job.span = span;
  job.scale = 1 / std::sqrt(float(depth));
  job.window = t.pick<size_t>({0, 0, 1, 5, 6, 40});
  t.isa.cached_attention(job, t.pool);
}

void float_gemm(Trial& t) {
  const size_t rows = t.size(33), depth = t.size(), columns = t.size();
  FloatGemmJob job{};
  job.x = t.reals({1, 1, rows, depth}, 2);
  job.out = t.output(Type::f32, {1, 1, rows, columns});
  job.panels = weight_panels(t, depth, columns);
  t.isa.float_gemm(job, t.pool);
}

void recurrent(Trial& t) {
  const size_t steps = t.size(5), batch = t.size(5), width = t.size(65);
  const bool has_cell = t.one_in(2);
  const size_t columns = (has_cell ? 4 : 3) * width;
  RecurrentJob job{};
  job.x = t.reals({1, steps, batch, columns}, 2);
  job.out = t.output(Type::f32, {1, steps, batch, width});
  job.first_state = t.reals({1, 1, batch, width}, 1);
  if (has_cell) job.first_cell = t.reals({1, 1, batch, width}, 1);
  if (has_cell) job.cell = t.output(Type::f32, {1, 1, batch, width});
  job.sums = t.output(Type::f32, {1, 1, batch, columns});
  job.panels = weight_panels(t, width, columns);
  job.bias = t.floats(columns, -1, 1);
  t.isa.recurrent(job, t.pool);
}

void arithmetic(Trial& t) {
  const Shape shape = any_rows(t);
  ArithmeticJob job{};
  job.kind = ArithmeticJob::Kind(t.between(0, ArithmeticJob::quotient));
  job.a = t.reals(shape, 5, true);
  job.b = t.reals(shape, 5, true);
  if (t.one_in(3)) job.b.stride[3] = 0;
  job.out = t.output(Type::f32, shape);
  t.isa.arithmetic(job, t.pool);
}

}  // namespace qtool::selftest
