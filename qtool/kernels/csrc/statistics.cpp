#include "statistics.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace qtool::statistics {
namespace {

// Independent lanes let the compiler vectorize these loops for any CPU.
constexpr size_t kLanes = 32;
constexpr size_t kStepsInFloat = 64;  // then partial sums move to double
constexpr size_t kChunk = 256;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Lanes {
  float low[kLanes], high[kLanes], sum[kLanes], squares[kLanes];

  Lanes() {
    for (size_t i = 0; i < kLanes; ++i) {
      low[i] = kInfinity, high[i] = -kInfinity, sum[i] = 0, squares[i] = 0;
    }
  }

  void add(const float* x, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      const float value = x[i];
      low[i] = value < low[i] ? value : low[i];
      high[i] = value > high[i] ? value : high[i];
      sum[i] += value;
      squares[i] += value * value;
    }
  }

  // Folds lanes [first, last) into one channel's column of the result.
  void flush(size_t first, size_t last, double* column, size_t channels) const {
    float least = kInfinity, most = -kInfinity;
    double total = 0, total_squares = 0;
    for (size_t i = first; i < last; ++i) {
      least = std::min(least, low[i]), most = std::max(most, high[i]);
      total += sum[i], total_squares += squares[i];
    }
    column[0] = std::min<double>(column[0], least);
    column[channels] = std::max<double>(column[channels], most);
    column[2 * channels] += total;
    column[3 * channels] += total_squares;
  }
};

inline int32_t slot_of(float value, int32_t top_key) {
  int32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const int32_t magnitude = bits & 0x7fffffff;
  const int32_t offset = (magnitude >> 20) - (top_key & 0x7ff) + kBinsPerSign - 1;
  const int32_t bin = std::min(std::max(offset, 1), kBinsPerSign - 1);
  return (magnitude ? bin : 0) + (bits < 0 ? kBinsPerSign : 0);
}

void moments_of_rows(const float* x, Extent e, double* moments) {
  for (size_t row = 0; row < e.outer; row += kStepsInFloat) {
    const size_t last_row = std::min(e.outer, row + kStepsInFloat);
    for (size_t c = 0; c < e.channels; c += kLanes) {
      const size_t width = std::min(kLanes, e.channels - c);
      Lanes lanes;
      for (size_t r = row; r < last_row; ++r) lanes.add(x + r * e.channels + c, width);
      for (size_t i = 0; i < width; ++i) lanes.flush(i, i + 1, moments + c + i, e.channels);
    }
  }
}

void moments_of_planes(const float* x, Extent e, double* moments) {
  for (size_t plane = 0; plane < e.outer * e.channels; ++plane, x += e.inner) {
    for (size_t start = 0; start < e.inner; start += kLanes * kStepsInFloat) {
      const size_t end = std::min(e.inner, start + kLanes * kStepsInFloat);
      Lanes lanes;
      for (size_t i = start; i < end; i += kLanes) lanes.add(x + i, std::min(kLanes, end - i));
      lanes.flush(0, kLanes, moments + plane % e.channels, e.channels);
    }
  }
}

}  // namespace

void channel_moments(const float* x, Extent e, double* moments) {
  std::fill_n(moments, e.channels, kInfinity);
  std::fill_n(moments + e.channels, e.channels, -kInfinity);
  std::fill_n(moments + 2 * e.channels, 2 * e.channels, 0.0);
  (e.inner == 1 ? moments_of_rows : moments_of_planes)(x, e, moments);
}

void count_bins(const float* x, Extent e, const int32_t* top_keys, int64_t* counts) {
  constexpr size_t kSlots = 2 * kBinsPerSign;
  int32_t slots[kChunk];
  if (e.inner == 1) {
    // A few channels at a time, so that their counters stay in the cache.
    for (size_t c = 0; c < e.channels; c += kLanes) {
      const size_t width = std::min(kLanes, e.channels - c);
      for (size_t r = 0; r < e.outer; ++r) {
        const float* row = x + r * e.channels + c;
        for (size_t i = 0; i < width; ++i) slots[i] = slot_of(row[i], top_keys[c + i]);
        for (size_t i = 0; i < width; ++i) ++counts[(c + i) * kSlots + slots[i]];
      }
    }
    return;
  }
  for (size_t plane = 0; plane < e.outer * e.channels; ++plane, x += e.inner) {
    const int32_t top_key = top_keys[plane % e.channels];
    int64_t* own = counts + plane % e.channels * kSlots;
    if (e.inner <= kChunk) {
      for (size_t i = 0; i < e.inner; ++i) slots[i] = slot_of(x[i], top_key);
      for (size_t i = 0; i < e.inner; ++i) ++own[slots[i]];
      continue;
    }
    uint32_t tallies[4][kSlots] = {};
    for (size_t start = 0; start < e.inner; start += kChunk) {
      const size_t count = std::min(kChunk, e.inner - start);
      for (size_t i = 0; i < count; ++i) slots[i] = slot_of(x[start + i], top_key);
      // Neighbours often share a bin, and each count would wait for the last: take distant ones.
      const size_t quarter = count / 4;
      for (size_t i = 0; i < quarter; ++i) {
        for (size_t part = 0; part < 4; ++part) ++tallies[part][slots[part * quarter + i]];
      }
      for (size_t i = 4 * quarter; i < count; ++i) ++tallies[0][slots[i]];
    }
    for (size_t slot = 0; slot < kSlots; ++slot) {
      own[slot] += int64_t(tallies[0][slot]) + tallies[1][slot] + tallies[2][slot] + tallies[3][slot];
    }
  }
}

}  // namespace qtool::statistics
