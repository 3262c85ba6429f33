// Conversions, element-wise arithmetic, tables, pooling and embeddings.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "trial.h"

namespace qtool::selftest {
namespace {

Shape any_shape(Trial& t) {
  if (t.one_in(10)) return {1, 1, 2, 9001};
  return {1, t.pick<size_t>({1, 1, 3}), t.size(33), t.size()};
}

// Element-wise quantizers run along the columns of every matrix alike.
void expect_converted(Trial& t, const ConvertJob& job, Place place, float real) {
  if (job.out.type == Type::f32) return t.expect_real(job.out, place, real, {});
  t.expect(integer_at(job.out, place) == quantized(real, job.quantizer, place.column));
}

}  // namespace

void convert(Trial& t) {
  const Shape shape = any_shape(t);
  const Type source = t.pick({Type::f32, Type::f32, Type::u8, Type::s8, Type::i32});
  ConvertJob job{};
  if (source == Type::f32) {
    job.x = t.reals(shape, 8, true);
  } else {
    const size_t channels = t.one_in(2) ? shape.columns : 0;
    const float scale = source == Type::i32 ? 4e-9f : 0.05f;
    job.mask = channels ? ~size_t{0} : 0;
    job.scale = t.floats(channels, scale, 2 * scale);
    job.zero = t.ints(channels, 0, 127);
    job.x = source == Type::i32 ? t.tensor(source, shape) : t.codes(source, shape, 60);
  }
  if (source == Type::i32) {
    each_place(job.x, [&](Place place) {
      const int32_t sum = t.between(INT32_MIN + 127, INT32_MAX);
      std::memcpy(address(job.x, place), &sum, sizeof sum);
    });
  }
  job.out = t.output(source != Type::f32 && t.one_in(2) ? Type::f32 : t.byte_type(), shape);
  job.quantizer = t.quantizer(job.out.type, shape.columns);
  t.isa.convert(job, t.pool);
  each_place(job.out, [&](Place place) {
    if (source == Type::f32) return expect_converted(t, job, place, real_at(job.x, place));
    const size_t c = place.column & job.mask;
    expect_converted(t, job, place, float(integer_at(job.x, place) - job.zero[c]) * job.scale[c]);
  });
}

void planar(Trial& t) {
  const size_t images = t.size(2), channels = t.size(5), pixels = t.one_in(3) ? 601 : t.size();
  ConvertJob job{};
  job.planar = true;
  job.x = t.reals({1, images, channels, pixels}, 8, true);
  job.out = t.output(t.byte_type(), {1, images, pixels, channels});
  std::swap(job.out.shape[2], job.out.shape[3]);
  std::swap(job.out.stride[2], job.out.stride[3]);
  job.quantizer = t.quantizer(job.out.type, channels);
  t.isa.convert(job, t.pool);
  each_place(job.out, [&](Place p) {
    t.expect(integer_at(job.out, p) == quantized(real_at(job.x, p), job.quantizer, p.row));
  });
}

void dynamic_quantize(Trial& t) {
  const Shape shape = any_shape(t);
  const float spread = t.pick({0.f, 1.f, 100.f});
  DynamicQuantizeJob job{};
  const View x = job.convert.x = t.reals(shape, spread, t.one_in(6));
  job.convert.out = t.output(Type::u8, shape);
  Quantizer q = job.convert.quantizer = t.quantizer(Type::u8, shape.columns);
  job.params = reinterpret_cast<float*>(t.output(Type::f32, {1, 1, 1, 2}).data);
  job.extremes = t.array<Extremes>(t.pool.threads());
  job.scales = t.array<float>((shape.columns & q.mask) + kVectorSlack);
  t.isa.dynamic_quantize(job, t.pool);

  float low = 0, high = 0;
  each_place(x, [&](Place place) {
    const size_t c = place.column & q.mask;
    const float smooth = (real_at(x, place) + q.shift[c]) * q.multiplier[c];
    low = std::fmin(low, smooth), high = std::fmax(high, smooth);
  });
  const float scale = high > low ? (high - low) / 255 : 1;
  q.scale = job.scales, q.zero = nullptr;
  q.codes = {code_of(-low / scale, {0, 0, 255, 0}), 0, 255, 0};
  t.expect(job.params[0] == scale && job.params[1] == float(q.codes.zero));
  std::fill_n(job.scales, (shape.columns & q.mask) + 1, scale);
  each_place(x, [&](Place p) {
    t.expect(integer_at(job.convert.out, p) == quantized(real_at(x, p), q, p.column));
  });
}

void quantize_rows(Trial& t) {
  Shape shape = any_shape(t);
  shape = {1, 1, shape.rows, shape.columns};
  const int zero = t.pick({2, 32, 128, 253});
  QuantizeRowsJob job{};
  const float size = t.pick({0.f, 1.f, 100.f});  // compilers evaluate arguments in any order
  job.x = t.reals(shape, size, t.one_in(6));
  job.out = t.output(Type::u8, shape);
  job.steps = t.output(Type::f32, {1, 1, shape.rows, 1});
  job.quantizer = t.quantizer(Type::u8, shape.columns);
  job.quantizer.codes = {zero, 0, 255, 0};
  job.per_low = -1.f / float(zero), job.per_high = 1.f / float(255 - zero), job.least = 1e-20f;
  t.isa.quantize_rows(job, t.pool);

  const Quantizer& q = job.quantizer;
  const auto smooth = [&](Place p) {
    return (real_at(job.x, p) + q.shift[p.column & q.mask]) * q.multiplier[p.column & q.mask];
  };
  std::vector<float> steps(shape.rows, job.least);
  each_place(job.x, [&](Place p) {
    const float needed = std::fmax(smooth(p) * job.per_low, smooth(p) * job.per_high);
    steps[p.row] = std::fmax(steps[p.row], needed);
  });
  each_place(job.x, [&](Place p) {
    t.expect(real_at(job.steps, {0, p.row, 0}) == steps[p.row]);
    t.expect(integer_at(job.out, p) == code_of(smooth(p) / steps[p.row], q.codes));
  });
}

void binary(Trial& t) {
  const Shape shape = any_shape(t);
  const Type a = t.byte_type(), b = t.byte_type();
  BinaryJob job{};
  job.multiply = t.one_in(2);
  job.a_zero = t.zero_point(a), job.b_zero = t.zero_point(b);
  job.a = t.codes(a, shape, job.a_zero), job.b = t.codes(b, shape, job.b_zero);
  if (t.one_in(3)) job.b.stride[2] = 0;
  job.a_ratio = t.pick({0.5f, t.real(0.001f, 1)}), job.b_ratio = t.pick({1.f, t.real(0.1f, 2)});
  job.out = t.output(t.byte_type(), shape);
  job.codes = t.target(job.out.type);
  t.isa.binary(job, t.pool);
  each_place(job.out, [&](Place place) {
    const float x = float(integer_at(job.a, place) - job.a_zero);
    const float y = float(integer_at(job.b, place) - job.b_zero);
    const float steps = job.multiply ? x * y * job.a_ratio : x * job.a_ratio + y * job.b_ratio;
    t.expect(integer_at(job.out, place) == code_of(steps, job.codes));
  });
}

void lookup(Trial& t) {
  const Shape shape = any_shape(t);
  const LookupJob job{t.codes(t.byte_type(), shape, 100), t.output(Type::u8, shape), t.table()};
  t.isa.lookup(job, t.pool);
  each_place(job.out, [&](Place place) {
    t.expect(*address(job.out, place) == job.table[*address(job.x, place)]);
  });
}

void pooling(Trial& t) {
  PoolingJob job{};
  const Window& w = job.window = t.window(t.pick({1, 2, 2, 3}));
  const size_t images = t.size(2), channels = t.size(), taps = volume(w.kernel);
  const Type type = t.byte_type();
  job.average = t.one_in(2), job.count_padding = t.one_in(2);
  job.input = {0.05f, t.zero_point(type), nullptr};
  job.output_scale = t.pick({0.05f, 0.031f});
  job.x = t.codes(type, {1, 1, images * volume(w.input), channels}, job.input.zero);
  job.out = t.output(job.average ? t.byte_type() : type, {1, 1, images * volume(w.output), channels});
  job.codes = t.target(job.out.type);
  t.isa.pooling(job, t.pool);

  if (!t.against_loops) return;
  each_place(job.out, [&](Place place) {
    int64_t most = type == Type::s8 ? -128 : 0, sum = 0;
    size_t count = 0;
    for (size_t tap = 0; tap < taps; ++tap) {
      const ptrdiff_t pixel = pixel_under(w, place.row, tap);
      if (pixel < 0) continue;
      const int64_t code = integer_at(job.x, {0, size_t(pixel), place.column});
      most = std::max(most, code), sum += code - job.input.zero, ++count;
    }
    const float divisor = float(job.count_padding ? taps : std::max<size_t>(count, 1));
    const int mean = code_of(float(sum) * (job.input.scale / (job.output_scale * divisor)), job.codes);
    t.expect(integer_at(job.out, place) == (job.average ? mean : most));
  });
}

void embedding(Trial& t) {
  const size_t rows = t.size(), width = t.size(), count = t.size(17);
  const int limit = int(rows);
  int64_t bad_index = 0;
  EmbeddingJob job{t.tensor(Type::i64, {1, 1, count, 1}),
                   t.codes(t.byte_type(), {1, 1, rows, width}, 60),
                   t.output(Type::f32, {1, 1, count, width}),
                   t.floats(rows, 0.01f, 0.1f),
                   t.ints(rows, 0, 127),
                   &bad_index};
  const int64_t stray = t.pick({0, 0, limit, -limit - 1});
  each_place(job.indices, [&](Place place) {
    const int64_t index = stray && place.row == count - 1 ? stray : t.between(-limit, limit - 1);
    std::memcpy(address(job.indices, place), &index, sizeof index);
  });
  t.isa.embedding(job, t.pool);
  t.expect(bad_index == stray);
  each_place(job.out, [&](Place place) {
    if (stray && place.row == count - 1) return;
    const size_t row = size_t(integer_at(job.indices, {0, place.row, 0}) + limit) % rows;
    const int64_t code = integer_at(job.table, {0, row, place.column});
    t.expect_real(job.out, place, float(code - job.zero[row]) * job.scale[row], {});
  });
}

}  // namespace qtool::selftest
