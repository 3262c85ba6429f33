// Per-channel statistics for calibration. Tensors are dense, with the axes (outer, channel, inner).
#pragma once

#include <cstddef>
#include <cstdint>

namespace qtool::statistics {

constexpr int kBinsPerSign = 64;

struct Extent {
  size_t outer, channels, inner;
};

// Writes four rows of `channels` numbers: minimum, maximum, sum and sum of squares.
void channel_moments(const float* x, Extent extent, double* moments);

// Adds to counts[channel][sign][bin]; kernels/statistics.py defines the bins.
void count_bins(const float* x, Extent extent, const int32_t* top_keys, int64_t* counts);

}  // namespace qtool::statistics
