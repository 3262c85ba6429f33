// Builds jobs from arguments. Whatever these accept, a kernel stays inside its arrays.
#pragma once

#include "arguments.h"

namespace qtool {

constexpr int kWrite = Arguments::kWrite, kOptional = Arguments::kOptional;
constexpr int kStrided = Arguments::kStrided;
const Types kBytes = {Type::u8, Type::s8}, kFloats = {Type::f32};
const Types kReals = {Type::u8, Type::s8, Type::f32};

inline Gelu read_gelu(const Arguments& args) {
  return Gelu(args.has("gelu") ? args.integer("gelu", 0, 2) : 0);
}

inline const uint8_t* read_table(Arguments& args, int flags) {
  return args.vector<uint8_t>("table", Type::u8, 256, flags);
}

// With `shared`, every group uses the same per-column vectors.
inline Epilogue read_epilogue(Arguments& args, size_t groups, size_t columns, bool shared) {
  Epilogue e{};
  e.kind = Epilogue::Kind(args.integer("kind", 0, 2));
  const Types sums = {Type::i32};
  const bool codes = e.kind == Epilogue::to_codes, floats = e.kind == Epilogue::to_float;
  e.out = args.view("out", 3, codes ? kBytes : floats ? kReals : sums, kWrite);
  require(e.out.shape[2] > 0 && groups > 0 && columns > 0, "out", "is empty");
  require_shape(e.out, "out", 1, groups, e.out.shape[2], columns);
  e.residual = args.view("residual", 3, codes ? kBytes : kFloats, kOptional);
  require_like(e.residual, "residual", e.out);
  e.group_step = shared ? 0 : columns;
  const size_t channels = shared ? columns : groups * columns;
  e.bias = args.ints("bias", channels);
  e.weight_scale = args.floats("weight_scale", channels);
  if (codes) {
    e.output_scale = args.real("output_scale");
    e.codes = args.codes("codes");
    e.table = read_table(args, kOptional);
  }
  if (codes && e.residual.data) {
    e.own_ratio = args.real("a_ratio");
    e.residual_ratio = args.real("b_ratio");
    e.residual_zero = args.zero_point("b_zero", e.residual);
    e.sum_codes = args.codes("sum_codes");
  }
  if (floats) {
    e.row_steps = args.view("row_steps", 2, kFloats, kOptional);
    require_shape(e.row_steps, "row_steps", 1, 1, e.out.shape[2], 1);
    e.float_bias = args.floats("float_bias", channels);
    e.gelu = read_gelu(args);
    e.quantizer = args.quantizer(e.out, channels);
  }
  return e;
}

inline GemmJob read_gemm(Arguments& args, const PackedWeights& weights, bool shared) {
  GemmJob job{};
  job.weights = &weights;
  job.epilogue = read_epilogue(args, weights.groups, weights.columns, shared);
  job.weight_zero =
      args.ints("weight_zero", weights.columns * (shared ? 1 : weights.groups), kOptional);
  job.x = args.view("x", 3, kBytes);
  job.input = args.params(job.x);
  job.windowed = args.has("window");
  if (job.windowed) {
    job.window = args.window(job.x, job.epilogue.out);
    const double depth = Arguments::volume(job.window.kernel) * double(job.x.shape[3]);
    require(job.x.shape[1] == weights.groups && depth == double(weights.depth) && depth > 0, "x",
            "does not fit the weights");
  } else {
    require_shape(job.x, "x", 1, weights.groups, job.epilogue.out.shape[2], weights.depth);
  }
  return job;
}

inline DepthwiseJob read_depthwise(Arguments& args) {
  DepthwiseJob job{};
  job.x = args.view("x", 2, kBytes);
  job.input = args.params(job.x);
  job.epilogue = read_epilogue(args, 1, job.x.shape[3], false);
  const Window& w = job.window = args.window(job.x, job.epilogue.out);
  require(w.input[0] == 1 && w.output[0] == 1 && w.kernel[0] == 1, "window", "is not flat");
  for (const ptrdiff_t* field : {w.kernel, w.stride, w.dilation}) {
    require(field[1] <= kDepthwiseReach && field[2] <= kDepthwiseReach, "window", "is too wide");
  }
  const View weights = args.view("weights", 2, {Type::i32});
  const size_t taps = size_t(w.kernel[1] * ((w.kernel[2] + 1) / 2));
  require_shape(weights, "weights", 1, 1, taps, job.x.shape[3] + kVectorSlack);
  require(weights.stride[2] >= 0, "weights", "run backwards");
  job.weights = reinterpret_cast<const int32_t*>(weights.data);
  job.weight_stride = size_t(weights.stride[2]) / 4;
  return job;
}

inline ConvertJob read_convert(Arguments& args) {
  ConvertJob job{};
  job.planar = args.flag("planar");
  const Types any = {Type::u8, Type::s8, Type::i32, Type::f32};
  job.x = args.view("x", 3, job.planar ? kFloats : any);
  job.out = args.view("out", 3, job.planar ? kBytes : kReals, kWrite | (job.planar ? kStrided : 0));
  require_like(job.out, "out", job.x);
  job.gelu = read_gelu(args);
  job.sigmoid = args.flag("sigmoid");
  job.quantizer = args.quantizer(job.out, job.x.shape[job.planar ? 2 : 3]);
  if (job.x.type != Type::f32) {
    job.mask = args.flag("uniform") ? 0 : ~size_t{0};
    job.scale = args.floats("x_scales", job.x.shape[3] & job.mask);
    job.zero = args.ints("x_zeros", job.x.shape[3] & job.mask);
  }
  return job;
}

// The caller supplies `extremes`.
inline DynamicQuantizeJob read_dynamic_quantize(Arguments& args) {
  DynamicQuantizeJob job{};
  const ConvertJob& c = job.convert = read_convert(args);
  require(!c.planar && c.x.type == Type::f32 && c.out.type == Type::u8, "x", "has the wrong type");
  job.params = args.vector<float>("params", Type::f32, 2, kWrite);
  const size_t size = (c.x.shape[3] & c.quantizer.mask) + kVectorSlack;
  job.scales = args.vector<float>("scales", Type::f32, size, kWrite);
  return job;
}

inline QuantizeRowsJob read_quantize_rows(Arguments& args) {
  QuantizeRowsJob job{};
  job.x = args.view("x", 2, kFloats);
  require_like(job.out = args.view("out", 2, {Type::u8}, kWrite), "out", job.x);
  job.steps = args.view("steps", 2, kFloats, kWrite);
  require_shape(job.steps, "steps", 1, 1, job.x.shape[2], 1);
  job.quantizer = args.quantizer(job.out, job.x.shape[3]);
  job.per_low = args.real("per_low");
  job.per_high = args.real("per_high");
  job.least = args.real("least");
  return job;
}

inline BinaryJob read_binary(Arguments& args) {
  BinaryJob job{};
  job.out = args.view("out", 3, kBytes, kWrite);
  require_like(job.a = args.view("a", 3, kBytes), "a", job.out);
  require_like(job.b = args.view("b", 3, kBytes), "b", job.out);
  job.multiply = args.flag("multiply");
  job.a_zero = args.zero_point("a_zero", job.a);
  job.b_zero = args.zero_point("b_zero", job.b);
  job.a_ratio = args.real("a_ratio");
  job.b_ratio = args.real("b_ratio");
  job.codes = args.codes("codes");
  return job;
}

inline LookupJob read_lookup(Arguments& args) {
  const LookupJob job{args.view("x", 3, kBytes), args.view("out", 3, kBytes, kWrite),
                      read_table(args, 0)};
  require_like(job.out, "out", job.x);
  return job;
}

inline PoolingJob read_pooling(Arguments& args) {
  PoolingJob job{};
  job.x = args.view("x", 2, kBytes);
  job.out = args.view("out", 2, kBytes, kWrite);
  require(job.x.shape[3] == job.out.shape[3], "out", "has the wrong shape");
  job.window = args.window(job.x, job.out);
  job.average = args.has("codes");
  if (job.average) {
    job.count_padding = args.flag("count_padding");
    job.input = args.params(job.x);
    job.output_scale = args.real("output_scale");
    job.codes = args.codes("codes");
  }
  return job;
}

inline LayerNormJob read_layer_norm(Arguments& args) {
  LayerNormJob job{};
  job.x = args.view("x", 2, kFloats);
  require_like(job.residual = args.view("residual", 2, kFloats, kOptional), "residual", job.x);
  require_like(job.total = args.view("total", 2, kFloats, kOptional | kWrite), "total", job.x);
  require_like(job.out = args.view("out", 2, kFloats, kOptional | kWrite), "out", job.x);
  require_like(job.codes = args.view("codes", 2, kBytes, kOptional | kWrite), "codes", job.x);
  job.gamma = args.floats("gamma", job.x.shape[3]);
  job.beta = args.floats("beta", job.x.shape[3]);
  job.epsilon = args.real("epsilon");
  job.uncentred = args.flag("uncentred");
  job.quantizer = args.quantizer(job.codes, job.x.shape[3]);
  return job;
}

inline ArithmeticJob read_arithmetic(Arguments& args) {
  ArithmeticJob job{};
  job.kind = ArithmeticJob::Kind(args.integer("kind", 0, ArithmeticJob::quotient));
  job.out = args.view("out", 3, kFloats, kWrite);
  const auto operand = [&](const char* name) {
    const View view = args.view(name, 3, kFloats, kStrided);
    require_like(view, name, job.out);
    require(view.stride[3] == 0 || view.stride[3] == sizeof(float), name, "has gaps in its rows");
    return view;
  };
  job.a = operand("a"), job.b = operand("b");
  return job;
}

inline SoftmaxJob read_softmax(Arguments& args) {
  const SoftmaxJob job{args.view("x", 2, kFloats), args.view("out", 2, kFloats, kWrite)};
  require_like(job.out, "out", job.x);
  return job;
}

inline EmbeddingJob read_embedding(Arguments& args) {
  EmbeddingJob job{};
  job.table = args.view("table", 2, kBytes);
  job.indices = args.view("indices", 2, {Type::i32, Type::i64});
  require(job.indices.shape[3] == 1, "indices", "has the wrong shape");
  job.out = args.view("out", 2, kFloats, kWrite);
  require_shape(job.out, "out", 1, 1, job.indices.shape[2], job.table.shape[3]);
  job.scale = args.vector<float>("scales", Type::f32, job.table.shape[2]);
  job.zero = args.vector<int32_t>("zeros", Type::i32, job.table.shape[2]);
  job.bad_index = args.vector<int64_t>("bad_index", Type::i64, 1, kWrite);
  return job;
}

inline AttentionJob read_attention(Arguments& args) {
  AttentionJob job{};
  job.q = args.view("q", 4, kFloats);
  job.k = args.view("k", 4, kFloats);
  job.v = args.view("v", 4, kFloats);
  job.mask = args.view("mask", 4, kFloats, kOptional);
  job.out = args.view("out", 4, kReals, kWrite);
  const size_t batch = job.q.shape[0], heads = job.q.shape[1], queries = job.q.shape[2];
  const size_t keys = job.k.shape[2], width = job.v.shape[3];
  require_shape(job.k, "k", batch, heads, keys, job.q.shape[3]);
  require_shape(job.v, "v", batch, heads, keys, width);
  require_shape(job.mask, "mask", batch, heads, queries, keys);
  require_shape(job.out, "out", batch, heads, queries, width);
  require(double(keys + 64) * double(job.q.shape[3] + width + 64) < 1e15, "k", "is too large");
  job.scale = args.real("scale");
  job.quantizer = args.quantizer(job.out, heads * width);
  return job;
}

}  // namespace qtool
