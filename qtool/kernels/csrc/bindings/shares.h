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

inline void cut(Share share, size_t axis, std::initializer_list<View*> views) {
  const size_t size = (*views.begin())->shape[axis];
  if (size % share.whole != 0) return;
  for (View* view : views) view->shape[axis] = size / share.whole * share.used;
}

// For views of one shape, whose rows may have been joined.
inline void cut_outermost(Share share, std::initializer_list<View*> views) {
  size_t axis = 0;
  while (axis < 3 && (*views.begin())->shape[axis] == 1) ++axis;
  cut(share, axis, views);
}

// Any other job is done in full.
template <class Job>
void shorten(Job&, Share) {}

inline void shorten(ArithmeticJob& job, Share share) {
  cut_outermost(share, {&job.out, &job.a, &job.b});
}

inline void shorten(ConvertJob& job, Share share) {
  if (!job.planar) cut_outermost(share, {&job.out, &job.x});
}

inline void shorten(BlockGemmJob& job, Share share) {
  cut(share, 2, {&job.x, &job.epilogue.out, &job.epilogue.residual});
}

inline void shorten(FloatGemmJob& job, Share share) { cut(share, 2, {&job.x, &job.out}); }

inline void shorten(GemmJob& job, Share share) {
  Epilogue& e = job.epilogue;
  if (job.windowed || job.x.shape[1] != 1) return;
  cut(share, 2, {&e.out, &job.x, &e.residual, &e.row_steps});
}

inline void shorten(QuantizeRowsJob& job, Share share) {
  cut(share, 2, {&job.x, &job.out, &job.steps});
}

inline void shorten(LayerNormJob& job, Share share) {
  cut(share, 2, {&job.x, &job.residual, &job.total, &job.out, &job.codes});
}

inline void shorten(EmbeddingJob& job, Share share) { cut(share, 2, {&job.out, &job.indices}); }

}  // namespace qtool
