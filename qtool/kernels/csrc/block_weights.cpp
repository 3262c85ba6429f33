#include "block_weights.h"

#include <algorithm>
#include <cstring>

#include "tasks.h"

namespace qtool {
namespace {

constexpr size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

const uint8_t* at(const View& view, size_t row, size_t column) {
  return view.data + ptrdiff_t(row) * view.stride[2] + ptrdiff_t(column) * view.stride[3];
}

// The float16 that equals this float32, or -1 if there is no finite one.
int32_t exact_half(const uint8_t* real) {
  uint32_t bits;
  std::memcpy(&bits, real, 4);
  const uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7FFFFFFF;
  const int exponent = int(size >> 23) - 127;
  if (size == 0) return int32_t(sign);
  if (exponent > 15 || exponent < -24) return -1;
  const int lowest = std::max(exponent, -14), dropped = 13 + lowest - exponent;
  const uint32_t significand = (size & 0x7FFFFF) | 0x800000;
  if (significand & ((1u << dropped) - 1)) return -1;
  return int32_t(sign | ((uint32_t(lowest + 14) << 10) + (significand >> dropped)));
}

bool fits_halves(const View& scales) {
  const bool by_rows = scales.stride[3] <= scales.stride[2];  // follow the order in memory
  for (size_t i = 0; i < scales.shape[by_rows ? 2 : 3]; ++i) {
    for (size_t j = 0; j < scales.shape[by_rows ? 3 : 2]; ++j) {
      if (exact_half(by_rows ? at(scales, i, j) : at(scales, j, i)) < 0) return false;
    }
  }
  return true;
}

// Flipping the top bit of signed codes and zero points makes them unsigned, and keeps differences.
uint8_t flip_of(const BlockSource& source) {
  return uint8_t(source.codes.type == Type::s8 ? 1 << (source.bits - 1) : 0);
}

uint8_t unsigned_code(const BlockSource& source, int code) {
  return uint8_t((code ^ flip_of(source)) & ((1 << source.bits) - 1));
}

// The packed word of one column that starts at depth `k`.
uint32_t word_at(const BlockSource& source, size_t column, size_t k) {
  const size_t count = source.bits == 4 ? 8 : 4;
  const ptrdiff_t step = source.codes.stride[3];
  const auto four = [&](size_t first) {
    const uint8_t* p = at(source.codes, column, first);
    return uint32_t(p[0] | p[step] << 8 | p[2 * step] << 16) | uint32_t(p[3 * step]) << 24;
  };
  uint32_t word = 0;
  if (k + count > source.depth) {
    for (size_t i = 0; k + i < source.depth; ++i) {
      const int byte = *at(source.codes, column, source.paired ? (k + i) / 2 : k + i);
      const uint32_t code = unsigned_code(source, source.paired && i % 2 ? byte >> 4 : byte);
      word |= code << (i % 4 * 8 + i / 4 * 4);
    }
    return word;
  }
  if (source.bits == 8) return four(k) ^ flip_of(source) * 0x01010101u;
  if (source.paired) {
    // Two exchanges turn the nibbles 0 1 2 3 4 5 6 7 into 0 4 1 5 2 6 3 7.
    word = four(k / 2);
    uint32_t moved = (word ^ word >> 8) & 0x0000FF00;
    word ^= moved ^ moved << 8;
    moved = (word ^ word >> 4) & 0x00F000F0;
    word ^= moved ^ moved << 4;
  } else {
    word = (four(k) & 0x0F0F0F0F) | (four(k + 4) & 0x0F0F0F0F) << 4;
  }
  return word ^ flip_of(source) * 0x11111111u;
}

// `source` is a copy, so that the compiler knows that no store changes it.
void pack_panel(const PackedBlocks& weights, const BlockSource source, size_t panel) {
  const size_t width = weights.panel_columns, first = panel * width;
  const size_t columns = std::min(width, weights.columns - first);
  const size_t sharing = source.bits == 4 ? width / 2 : width, per_word = source.bits == 4 ? 8 : 4;
  uint8_t* to = weights.data + panel * weights.panel_bytes;
  std::memset(to, 0, weights.panel_bytes);
  for (size_t block = 0, k = 0; block < weights.blocks; ++block) {
    for (size_t c = 0; c < columns; ++c) {
      const uint8_t* scale = at(source.scales, first + c, block);
      if (weights.half_scales) {
        const uint16_t half = uint16_t(exact_half(scale));
        std::memcpy(to + 2 * c, &half, 2);
      } else {
        std::memcpy(to + 4 * c, scale, 4);
      }
      if (!source.zeros.data) continue;
      const uint8_t zero = unsigned_code(source, *at(source.zeros, first + c, block));
      to[weights.scale_bytes + (c < sharing ? c : c - sharing)] |= c < sharing ? zero : zero << 4;
    }
    to += weights.scale_bytes + weights.zero_bytes;
    const size_t end = std::min(k + source.block_size, weights.padded_depth);
    for (; k < end; k += per_word, to += 4 * width) {
      for (size_t c = 0; c < columns; ++c) {
        const uint32_t word = word_at(source, first + c, k);
        std::memcpy(to + 4 * c, &word, 4);
      }
    }
  }
}

}  // namespace

size_t lay_out(PackedBlocks& weights, const BlockSource& source, size_t panel_columns) {
  const size_t unit_bytes = panel_columns * kUnit * size_t(source.bits) / 8;
  weights.columns = source.codes.shape[2];
  weights.depth = source.depth;
  weights.padded_depth = divide_up(source.depth, kUnit) * kUnit;
  weights.block_size = source.block_size;
  weights.blocks = divide_up(source.depth, source.block_size);
  weights.bits = source.bits;
  weights.zero = unsigned_code(source, source.zero);
  weights.half_scales = fits_halves(source.scales);
  weights.panel_columns = panel_columns;
  weights.scale_bytes = panel_columns * (weights.half_scales ? 2 : 4);
  weights.zero_bytes = source.zeros.data ? unit_bytes / kUnit : 0;
  weights.panel_bytes = weights.blocks * (weights.scale_bytes + weights.zero_bytes) +
                        weights.padded_depth / kUnit * unit_bytes;
  return divide_up(weights.columns, panel_columns) * weights.panel_bytes;
}

void pack_blocks(const PackedBlocks& weights, const BlockSource& source, Pool& pool) {
  const struct Job {
    const PackedBlocks& weights;
    const BlockSource& source;
  } job{weights, source};
  const Task task = [](const void* context, size_t panel, Worker&) {
    const Job& given = *static_cast<const Job*>(context);
    pack_panel(given.weights, given.source, panel);
  };
  run_tasks(pool, divide_up(weights.columns, weights.panel_columns), 0, task, &job);
}

void unpack_column(const PackedBlocks& weights, size_t column, uint8_t* out) {
  const size_t width = weights.panel_columns, per_word = weights.bits == 4 ? 8 : 4;
  const uint8_t* panel = weights.data + column / width * weights.panel_bytes;
  size_t word = column % width * 4;
  for (size_t k = 0; k < weights.depth; k += per_word, word += 4 * width) {
    if (k % weights.block_size == 0) word += weights.scale_bytes + weights.zero_bytes;
    for (size_t i = 0; i < per_word && k + i < weights.depth; ++i) {
      out[k + i] = uint8_t(panel[word + i % 4] >> (i / 4 * 4) & ((1 << weights.bits) - 1));
    }
  }
}

}  // namespace qtool
