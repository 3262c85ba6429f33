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

inline CachedAttentionJob read_cached_attention(Arguments& args) {
  CachedAttentionJob job{};
  job.q = args.view("q", 3, kFloats);
  job.k = args.view("k", 3, kFloats);
  job.v = args.view("v", 3, kFloats);
  job.out = args.view("out", 3, kFloats, kWrite);
  job.keys = args.view("keys", 4, kFloats, kWrite);
  job.values = args.view("values", 3, kFloats, kWrite);
  const size_t tokens = job.q.shape[1], heads = job.q.shape[2], depth = job.q.shape[3];
  const size_t shared = job.k.shape[2], width = job.v.shape[3], panels = job.keys.shape[1];
  require(heads && shared && depth && width && heads % shared == 0, "k", "has the wrong shape");
  require_shape(job.k, "k", 1, tokens, shared, depth);
  require_shape(job.v, "v", 1, tokens, shared, width);
  require_shape(job.out, "out", 1, tokens, heads, width);
  require_shape(job.keys, "keys", shared, panels, depth, kCachePanel);
  require_shape(job.values, "values", 1, shared, panels * kCachePanel,
                (width + kCachePanel - 1) / kCachePanel * kCachePanel);
  require(has_dense_rows(job.keys) && has_dense_rows(job.values), "cache", "has gaps");
  job.span = args.vector<int64_t>("span", Type::i64, 2);
  job.scale = args.real("scale");
  job.window = size_t(args.integer("window", 0, INT32_MAX));
  return job;
}

}  // namespace qtool
