// Cutting a bound job down to the first part of its rows. Sizes only shrink, and alike in all of a
// job's views, so the job stays inside its arrays.
#pragma once

#include <initializer_list>

#include "jobs.h"

namespace qtool {

// `used` parts in `whole`, with 0 < used <= whole.
struct Share {
  size_t used = 1, whole = 1;
};

inline bool cut(Share share, size_t axis, std::initializer_list<View*> views) {
  const size_t size = (*views.begin())->shape[axis];
  if (size % share.whole != 0) return false;
  for (View* view : views) view->shape[axis] = size / share.whole * share.used;
  return true;
}

// For views of one shape, whose rows may have been joined.
inline bool cut_outermost(Share share, std::initializer_list<View*> views) {
  size_t axis = 0;
  while (axis < 3 && (*views.begin())->shape[axis] == 1) ++axis;
  return cut(share, axis, views);
}

// Any other job is done in full.
template <class Job>
bool shorten(Job&, Share) {
  return false;
}

inline bool shorten(ArithmeticJob& job, Share share) {
  return cut_outermost(share, {&job.out, &job.a, &job.b});
}

inline bool shorten(ConvertJob& job, Share share) {
  return !job.planar && cut_outermost(share, {&job.out, &job.x});
}

inline bool shorten(BlockGemmJob& job, Share share) {
  return cut(share, 2, {&job.x, &job.epilogue.out, &job.epilogue.residual});
}

inline bool shorten(FloatGemmJob& job, Share share) { return cut(share, 2, {&job.x, &job.out}); }

inline bool shorten(GemmJob& job, Share share) {
  Epilogue& e = job.epilogue;
  if (job.windowed || job.x.shape[1] != 1) return false;
  return cut(share, 2, {&e.out, &job.x, &e.residual, &e.row_steps});
}

inline bool shorten(QuantizeRowsJob& job, Share share) {
  return cut(share, 2, {&job.x, &job.out, &job.steps});
}

inline bool shorten(LayerNormJob& job, Share share) {
  return cut(share, 2, {&job.x, &job.residual, &job.total, &job.out, &job.codes});
}

inline bool shorten(EmbeddingJob& job, Share share) {
  return cut(share, 2, {&job.out, &job.indices});
}

inline bool shorten(AttentionJob& job, Share share) {
  if (job.q.shape[2] != job.k.shape[2]) return false;
  if (!cut(share, 2, {&job.q, &job.k, &job.v, &job.mask, &job.out})) return false;
  job.mask.shape[3] = job.k.shape[2];
  return true;
}

}  // namespace qtool
