// GEMM, convolution and depthwise convolution, with every epilogue.
#include <algorithm>
#include <cmath>

#include "packed_sizes.h"
#include "trial.h"

namespace qtool::selftest {
namespace {


// Weights as [groups, columns, taps, channels], and zero points in their own type.
struct Weights {
  View values;
  const int32_t* zero;

  int centred(size_t group, size_t column, size_t tap, size_t channel) const {
    const int offset = zero ? zero[group * values.shape[1] + column] : 0;
    return int(integer_at(values, {column, tap, channel, group})) - offset;
  }
};

Weights draw_weights(Trial& t, Shape shape) {
  const size_t columns = shape.batch * shape.matrices;
  if (t.one_in(5)) {
    const Type type = t.byte_type();
    const int low = type == Type::s8 ? -128 : 0;
    return {t.codes(type, shape, low + 128), t.ints(columns, low, low + 255)};
  }
  View values = t.tensor(Type::s8, shape);
  if (shape.rows == 1 && t.one_in(2)) {  // stored as [depth, columns]
    values = t.tensor(Type::s8, {shape.batch, 1, shape.columns, shape.matrices});
    std::swap(values.shape[1], values.shape[3]);
    std::swap(values.shape[2], values.shape[3]);
    values.stride[1] = 1, values.stride[3] = values.stride[2];
  }
  // Up to 64, no pair of products saturates an int16.
  const int most = t.pick({10, 30, 64, 64, 127});
  const bool extreme = t.one_in(4);
  each_place(values, [&](Place place) {
    const int least = most == 127 ? -128 : -most;
    *address(values, place) = uint8_t(extreme ? t.pick({least, most, most}) : t.between(least, most));
  });
  return {values, nullptr};
}

Epilogue draw_epilogue(Trial& t, size_t groups, size_t rows, size_t columns, size_t depth) {
  const Shape shape{1, groups, rows, columns};
  const size_t channels = groups * columns;
  const int reach = t.pick({5000, 5000, 5000, INT32_MAX});
  Epilogue e{};
  e.kind = t.pick({Epilogue::to_int32, Epilogue::to_codes, Epilogue::to_float});
  e.group_step = columns;
  e.bias = t.ints(channels, -reach, reach);
  e.weight_scale = t.floats(channels, 0.005f, 0.02f);
  Type type = e.kind == Epilogue::to_int32 ? Type::i32 : t.byte_type();
  if (e.kind == Epilogue::to_codes) {
    e.output_scale = 0.02f * std::sqrt(float(depth));
    e.codes = t.target(type);
    if (t.one_in(2)) {
      const Type other = t.byte_type();
      e.residual_zero = t.zero_point(other);
      e.residual = t.codes(other, shape, e.residual_zero);
      e.own_ratio = t.real(0.2f, 1.f), e.residual_ratio = t.pick({0.5f, 0.37f});
      e.sum_codes = t.target(type = t.byte_type());
    }
    if (t.one_in(3)) e.table = t.table();
  } else if (e.kind == Epilogue::to_float) {
    if (t.one_in(2)) type = Type::f32;
    if (t.one_in(2)) e.residual = t.reals(shape, 3);
    if (t.one_in(2)) e.row_steps = t.reals({1, 1, shape.rows, 1}, 1);
    e.float_bias = t.floats(channels, -1, 1);
    e.gelu = t.pick({Gelu::none, Gelu::none, Gelu::erf, Gelu::tanh});
    e.quantizer = t.quantizer(type, channels);
  }
  e.out = t.output(type, shape);
  return e;
}

void expect_finished(Trial& t, const Epilogue& e, float input_scale, Place place, uint32_t dot) {
  const size_t channel = place.matrix * e.group_step + place.column;
  const int32_t sum = int32_t(dot + uint32_t(e.bias[channel]));
  const float step = input_scale * e.weight_scale[channel];
  if (e.kind == Epilogue::to_int32) return t.expect(integer_at(e.out, place) == sum);
  if (e.kind == Epilogue::to_float) {
    const float row_step = e.row_steps.data ? real_at(e.row_steps, {0, place.row, 0}) : 1;
    float real = float(sum) * step * row_step + e.float_bias[channel];
    if (e.residual.data) real += real_at(e.residual, place);
    if (e.gelu == Gelu::none) t.expect_real(e.out, place, real, e.quantizer);
    return;
  }
  int code = code_of(float(sum) * (step / e.output_scale), e.codes);
  if (e.residual.data) {
    const float own = float(code + e.codes.flip - e.codes.zero) * e.own_ratio;
    const float other = float(integer_at(e.residual, place) - e.residual_zero) * e.residual_ratio;
    code = code_of(own + other, e.sum_codes);
  }
  t.expect(*address(e.out, place) == (e.table ? e.table[uint8_t(code)] : uint8_t(code)));
}

// `window` is null for a plain GEMM.
uint32_t dot(const View& x, int zero, const Window* window, const Weights& weights, Place place) {
  uint32_t sum = 0;
  for (size_t tap = 0; tap < weights.values.shape[2]; ++tap) {
    const ptrdiff_t row = window ? pixel_under(*window, place.row, tap) : ptrdiff_t(place.row);
    for (size_t k = 0; row >= 0 && k < x.shape[3]; ++k) {
      const int64_t code = integer_at(x, {place.matrix, size_t(row), k}) - zero;
      sum += uint32_t(code * weights.centred(place.matrix, place.column, tap, k));
    }
  }
  return sum;
}

void multiply(Trial& t, Shape input, size_t rows, size_t columns, const Window* window) {
  const size_t groups = input.matrices, taps = window ? volume(window->kernel) : 1;
  const Weights weights = draw_weights(t, {groups, columns, taps, input.columns});

  PackedWeights packed{};
  const PackedSizes sizes = lay_out(packed, weights.values, t.isa.panel_columns);
  packed.values = t.array<int8_t>(sizes.values);
  packed.sums = t.array<int32_t>(sizes.sums);
  packed.limits = t.one_in(6) ? nullptr : t.array<uint16_t>(sizes.limits);
  const Buffer surveys(t.isa.survey_bytes(packed.padded_depth) * t.pool.threads());
  t.isa.pack({weights.values, &packed, surveys.as()}, t.pool);

  GemmJob job{};
  const Type type = t.byte_type();
  job.input = t.params(type);
  job.x = t.codes(type, input, job.input.zero);
  job.windowed = window != nullptr;
  if (window) job.window = *window;
  job.weights = &packed;
  if (weights.zero) {
    int32_t* zero = t.ints(groups * columns, 0, 0);
    const int offset = weights.values.type == Type::u8 ? 128 : 0;
    for (size_t c = 0; c < groups * columns; ++c) zero[c] = weights.zero[c] - offset;
    job.weight_zero = zero;
  }
  job.epilogue = draw_epilogue(t, groups, rows, columns, packed.depth);
  t.isa.gemm(job, t.pool);

  if (!t.against_loops) return;
  each_place(job.epilogue.out, [&](Place place) {
    const uint32_t sum = dot(job.x, job.input.zero, window, weights, place);
    expect_finished(t, job.epilogue, job.input.scale, place, sum);
  });
}

}  // namespace

void gemm(Trial& t) {
  const size_t groups = t.pick<size_t>({1, 1, 1, 2}), rows = t.one_in(12) ? 197 : t.size(33);
  const size_t depth = t.pick<size_t>({t.size(), t.size(), 144, 400, 1024});
  multiply(t, {1, groups, rows, depth}, rows, t.size(rows * depth > 20000 ? 17 : 130), nullptr);
}

void conv(Trial& t) {
  const Window w = t.window(t.pick({1, 2, 2, 2, 3}));
  const size_t images = t.pick<size_t>({1, 1, 2}), groups = t.pick<size_t>({1, 1, 1, 2, 3});
  const size_t channels = t.size(33 / groups), columns = t.size(65 / groups / images);
  multiply(t, {1, groups, images * volume(w.input), channels}, images * volume(w.output), columns, &w);
}

// Sizes that take the Winograd kernel, on the paths that have one.
void conv_3x3(Trial& t) {
  const ptrdiff_t height = t.between(11, 17), width = t.between(11, 21), pad = t.between(0, 1);
  const ptrdiff_t lost = 2 - 2 * pad;
  const Window w{{1, height + lost, width + lost}, {1, height, width}, {1, 3, 3}, {1, 1, 1},
                 {1, 1, 1},                        {0, pad, pad},      {0, pad, pad}};
  const size_t images = t.pick<size_t>({1, 1, 2}), channels = t.pick<size_t>({20, 32, 68});
  const size_t columns = t.pick<size_t>({17, 33, images * channels > 40 ? 16u : 70u});
  multiply(t, {1, 1, images * volume(w.input), channels}, images * volume(w.output), columns, &w);
}

void depthwise(Trial& t) {
  DepthwiseJob job{};
  const Window& w = job.window = t.window(t.pick({1, 2, 2, 2}));
  const size_t images = t.pick<size_t>({1, 1, 2}), channels = t.size(), taps = volume(w.kernel);
  const Weights weights = draw_weights(t, {channels, 1, taps, 1});
  const size_t width = size_t(w.kernel[2]), pairs = (width + 1) / 2;
  job.weight_stride = channels + kVectorSlack;
  const size_t entries = taps / width * pairs * job.weight_stride;
  uint32_t* paired = t.array<uint32_t>(entries);
  std::fill_n(paired, entries, 0u);
  for (size_t tap = 0; tap < taps; ++tap) {
    uint32_t* row = paired + (tap / width * pairs + tap % width / 2) * job.weight_stride;
    for (size_t c = 0; c < channels; ++c) {
      row[c] |= uint32_t(uint16_t(weights.centred(c, 0, tap, 0))) << (tap % width % 2 * 16);
    }
  }
  job.weights = reinterpret_cast<const int32_t*>(paired);
  const Type type = t.byte_type();
  job.input = t.params(type);
  job.x = t.codes(type, {1, 1, images * volume(w.input), channels}, job.input.zero);
  job.epilogue = draw_epilogue(t, 1, images * volume(w.output), channels, taps);
  t.isa.depthwise(job, t.pool);

  if (!t.against_loops) return;
  const View groups{job.x.data, type, {1, channels, job.x.shape[2], 1}, {0, 1, job.x.stride[2], 1}};
  each_place(job.epilogue.out, [&](Place place) {
    const uint32_t sum = dot(groups, job.input.zero, &w, weights, {place.column, place.row, 0});
    expect_finished(t, job.epilogue, job.input.scale, place, sum);
  });
}

}  // namespace qtool::selftest
