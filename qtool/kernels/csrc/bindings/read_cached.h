// Arguments of the kernels that read floats in panels. Whatever these accept stays in its arrays.
#pragma once

#include "read_jobs.h"

namespace qtool {

inline bool has_dense_rows(const View& view) {
  return view.shape[2] < 2 || size_t(view.stride[2]) == view.shape[3] * sizeof(float);
}

inline FloatGemmJob read_float_gemm(Arguments& args) {
  const FloatGemmJob job{args.view("x", 2, kFloats), args.view("out", 2, kFloats, kWrite),
                         args.view("panels", 3, kFloats)};
  const size_t panels = (job.out.shape[3] + kCachePanel - 1) / kCachePanel;
  require_shape(job.out, "out", 1, 1, job.x.shape[2], size_t(args.integer("columns", 1, 1 << 30)));
  require_shape(job.panels, "panels", 1, panels, job.x.shape[3], kCachePanel);
  require(has_dense_rows(job.panels), "panels", "has gaps");
  return job;
}

inline RecurrentJob read_recurrent(Arguments& args) {
  RecurrentJob job{};
  job.out = args.view("out", 3, kFloats, kWrite);
  job.x = args.view("x", 3, kFloats);
  job.first_state = args.view("first_state", 2, kFloats);
  job.cell = args.view("cell", 2, kFloats, kOptional | kWrite);
  const size_t batch = job.out.shape[2], width = job.out.shape[3];
  const size_t columns = (job.cell.data ? 4 : 3) * width;
  require(width > 0, "out", "has the wrong shape");
  require_shape(job.x, "x", 1, job.out.shape[1], batch, columns);
  require_shape(job.first_state, "first_state", 1, 1, batch, width);
  require_like(job.cell, "cell", job.first_state);
  job.first_cell = args.view("first_cell", 2, kFloats, job.cell.data ? 0 : kOptional);
  require_like(job.first_cell, "first_cell", job.first_state);
  require_shape(job.sums = args.view("sums", 2, kFloats, kWrite), "sums", 1, 1, batch, columns);
  job.panels = args.view("panels", 3, kFloats);
  require_shape(job.panels, "panels", 1, (columns + kCachePanel - 1) / kCachePanel, width,
                kCachePanel);
  require(has_dense_rows(job.panels), "panels", "has gaps");
  job.bias = args.floats("bias", columns);
  return job;
}

// Gives the number of tokens that it has room for.
inline size_t read_cache(Arguments& args, View& keys, View& values, size_t heads, size_t depth,
                         size_t width) {
  keys = args.view("keys", 4, kFloats, kWrite);
  values = args.view("values", 3, kFloats, kWrite);
  require(heads && depth && width, "k", "has the wrong shape");
  require_shape(keys, "keys", heads, keys.shape[1], depth, kCachePanel);
  require_shape(values, "values", 1, heads, keys.shape[1] * kCachePanel,
                (width + kCachePanel - 1) / kCachePanel * kCachePanel);
  require(has_dense_rows(keys) && has_dense_rows(values), "cache", "has gaps");
  return values.shape[2];
}

inline FillCacheJob read_fill_cache(Arguments& args) {
  FillCacheJob job{};
  job.k = args.view("k", 3, kFloats);
  job.v = args.view("v", 3, kFloats);
  const size_t heads = job.k.shape[1], tokens = job.k.shape[2];
  const size_t width = size_t(args.integer("width", 1, 1 << 30));
  require_shape(job.v, "v", 1, heads, tokens, width);
  require_like(job.k_copy = args.view("k_copy", 3, kFloats, kOptional | kWrite), "k_copy", job.k);
  require_like(job.v_copy = args.view("v_copy", 3, kFloats, kOptional | kWrite), "v_copy", job.v);
  const size_t room = read_cache(args, job.keys, job.values, heads, job.k.shape[3], width);
  require(tokens <= room, "k", "does not fit the cache");
  return job;
}

inline CachedAttentionJob read_cached_attention(Arguments& args) {
  CachedAttentionJob job{};
  job.q = args.view("q", 3, kFloats);
  job.k = args.view("k", 3, kFloats);
  job.v = args.view("v", 3, kFloats);
  job.out = args.view("out", 3, kFloats, kWrite);
  const size_t tokens = job.q.shape[1], heads = job.q.shape[2], depth = job.q.shape[3];
  const size_t shared = job.k.shape[2], width = job.v.shape[3];
  read_cache(args, job.keys, job.values, shared, depth, width);
  require(heads && heads % shared == 0, "k", "has the wrong shape");
  require_shape(job.k, "k", 1, tokens, shared, depth);
  require_shape(job.v, "v", 1, tokens, shared, width);
  require_shape(job.out, "out", 1, tokens, heads, width);
  job.span = args.vector<int64_t>("span", Type::i64, 2);
  job.scale = args.real("scale");
  job.window = size_t(args.integer("window", 0, INT32_MAX));
  return job;
}

}  // namespace qtool
