// The calibration statistics, which need no instruction set or thread pool of their own.
#pragma once

#include "arguments.h"
#include "statistics.h"

namespace qtool {

template <class T, size_t Rank>
using Dense = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;

inline statistics::Extent extent_of(const Dense<const float, 3>& x) {
  return {x.shape(0), x.shape(1), x.shape(2)};
}

inline void channel_moments(Dense<const float, 3> x, Dense<double, 2> moments) {
  require(moments.shape(0) == 4 && moments.shape(1) == x.shape(1), "moments", "has the wrong shape");
  const nb::gil_scoped_release release;
  statistics::channel_moments(x.data(), extent_of(x), moments.data());
}

inline void count_bins(Dense<const float, 3> x, Dense<const int32_t, 1> top_keys,
                       Dense<int64_t, 3> counts) {
  require(top_keys.shape(0) == x.shape(1), "top_keys", "has the wrong shape");
  require(counts.shape(0) == x.shape(1) && counts.shape(1) == 2 &&
              counts.shape(2) == size_t(statistics::kBinsPerSign),
          "counts", "has the wrong shape");
  const nb::gil_scoped_release release;
  statistics::count_bins(x.data(), extent_of(x), top_keys.data(), counts.data());
}

inline void bind_statistics(nb::module_& m) {
  m.def("channel_moments", channel_moments, nb::arg().noconvert(), nb::arg().noconvert());
  m.def("count_bins", count_bins, nb::arg().noconvert(), nb::arg().noconvert(),
        nb::arg().noconvert());
}

}  // namespace qtool
