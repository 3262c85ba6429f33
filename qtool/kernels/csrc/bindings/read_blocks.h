// Arguments of the block-quantized product. Whatever these accept stays inside its arrays.
#pragma once

#include "block_weights.h"
#include "read_jobs.h"

namespace qtool {

inline BlockSource read_block_source(Arguments& args) {
  BlockSource source{};
  source.bits = args.integer("bits", 4, 8);
  source.paired = args.flag("paired");
  require(source.bits == 4 || (source.bits == 8 && !source.paired), "bits", "is out of range");
  source.block_size = size_t(args.integer("block_size", kUnit, kLargestBlock));
  require(source.block_size % kUnit == 0, "block_size", "is not a whole number of units");
  source.depth = size_t(args.integer("depth", 1, 1 << 30));
  source.codes = args.view("codes", 2, kBytes, kStrided);
  const size_t columns = source.codes.shape[2];
  const size_t blocks = (source.depth + source.block_size - 1) / source.block_size;
  require(columns > 0 && columns <= 1 << 30, "codes", "has the wrong shape");
  require_shape(source.codes, "codes", 1, 1, columns,
                source.paired ? (source.depth + 1) / 2 : source.depth);
  source.scales = args.view("scales", 2, kFloats, kStrided);
  require_shape(source.scales, "scales", 1, 1, columns, blocks);
  source.zeros = args.view("zeros", 2, {source.codes.type}, kStrided | kOptional);
  require_like(source.zeros, "zeros", source.scales);
  source.zero = args.zero_point("zero", source.codes);
  return source;
}

inline BlockGemmJob read_block_gemm(Arguments& args, const PackedBlocks& weights) {
  BlockGemmJob job{};
  job.weights = &weights;
  job.x = args.view("x", 2, kFloats);
  const size_t rows = job.x.shape[2];
  require(rows > 0, "x", "is empty");
  require_shape(job.x, "x", 1, 1, rows, weights.depth);
  job.multiplier = args.floats("x_multiplier", weights.depth);
  Epilogue& e = job.epilogue;
  e.kind = Epilogue::to_float;
  require_shape(e.out = args.view("out", 2, kReals, kWrite), "out", 1, 1, rows, weights.columns);
  require_like(e.residual = args.view("residual", 2, kFloats, kOptional), "residual", e.out);
  e.float_bias = args.floats("float_bias", weights.columns);
  e.gelu = read_gelu(args);
  e.quantizer = args.quantizer(e.out, weights.columns);
  return job;
}

}  // namespace qtool
