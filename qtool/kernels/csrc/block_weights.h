// Packing block-quantized weights. Paths differ only in their panel's width, so all share this.
#pragma once

#include "jobs.h"

namespace qtool {

// Weights as the caller holds them, with any strides. Only the low `bits` of a code are read.
struct BlockSource {
  View codes;   // [columns, depth], uint8 or int8
  View scales;  // [columns, blocks]
  View zeros;   // [columns, blocks] of the codes' type; if absent, `zero` serves all
  int zero, bits;
  size_t depth, block_size;
  bool paired;  // each byte of `codes` holds two, the earlier in its low half
};

// Fills in all but `data`, and gives the bytes that it needs.
size_t lay_out(PackedBlocks& weights, const BlockSource& source, size_t panel_columns);

void pack_blocks(const PackedBlocks& weights, const BlockSource& source, Pool& pool);

// One column's codes, unsigned and a byte each.
void unpack_column(const PackedBlocks& weights, size_t column, uint8_t* out);

}  // namespace qtool
