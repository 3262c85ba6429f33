// Arguments of the kernels that evaluate a formula. Whatever these accept stays in its arrays.
#pragma once

#include "read_cached.h"

namespace qtool {

// Slot i is the array "s<i>", with "c<i>" if it takes codes. One with no array is scratch.
// With `has_given`, slot 0 holds what the kernel itself computes.
inline Formula read_formula(Arguments& args, bool has_given) {
  Formula f{};
  f.matrices = size_t(args.integer("matrices", 1, INT32_MAX));
  f.rows = size_t(args.integer("rows", 1, INT32_MAX));
  f.columns = size_t(args.integer("columns", 1, INT32_MAX));
  f.slot_count = size_t(args.integer("slots", 1, kMostSlots));
  const View code = args.view("code", 2, {Type::u8});
  f.length = size_t(args.integer("length", 1, kMostInstructions));
  require_shape(code, "code", 1, 1, f.length, 2);
  for (size_t i = 0; i < f.length; ++i) {
    const uint8_t* fields = code.data + ptrdiff_t(i) * code.stride[2];
    require(fields[0] <= Instruction::store_codes && fields[1] < f.slot_count, "code", "is invalid");
    const Instruction next = f.code[i] = {Instruction::Operation(fields[0]), fields[1]};
    f.slots[next.slot].written |= next.operation == next.store || next.operation == next.store_codes;
  }
  for (size_t i = 0; i < f.slot_count; ++i) {
    Slot& slot = f.slots[i];
    const std::string name = "s" + std::to_string(i);
    slot.view = args.view(name.c_str(), 3, kReals, kOptional | kStrided | (slot.written ? kWrite : 0));
    require_shape(slot.view, name.c_str(), 1, f.matrices, f.rows, f.columns);
    const bool is_given = !slot.view.data && !slot.written;
    require(is_given == (has_given && i == 0), name.c_str(), "is missing or misplaced");
    if (!slot.view.data) slot.view.type = Type::f32;
    if (slot.written && slot.view.type != Type::f32) {
      slot.codes = args.codes(("c" + std::to_string(i)).c_str());
    }
  }
  for (size_t i = 0; i < f.length; ++i) {
    const Instruction next = f.code[i];
    const bool has_codes = f.slots[next.slot].view.type != Type::f32;
    const bool fits = has_codes == (next.operation >= Instruction::load_codes);
    require(fits || next.operation == Instruction::sigmoid, "code", "does not fit the types");
  }
  return f;
}

inline Formula read_pointwise(Arguments& args) { return read_formula(args, false); }

inline FloatConvJob read_float_conv(Arguments& args) {
  FloatConvJob job{};
  const Formula& f = job.formula = read_formula(args, true);
  job.x = args.view("x", 2, kFloats);
  View result{};
  result.shape[2] = f.matrices * f.rows;
  const Window& w = job.window = args.window(job.x, result);
  require(Arguments::volume(w.output) == double(f.rows), "window", "does not fit the result");
  const size_t channels = job.x.shape[3];
  const double taps = Arguments::volume(w.kernel);
  job.depthwise = args.flag("depthwise");
  job.weights = args.view("weights", job.depthwise ? 2 : 3, kFloats);
  const size_t depth = job.weights.shape[2];
  if (job.depthwise) {
    require(w.input[0] == 1 && w.output[0] == 1 && w.kernel[0] == 1 && !w.before[0], "window", "is not flat");
    require(channels == f.columns && taps == double(depth), "x", "does not fit the weights");
    require_shape(job.weights, "weights", 1, 1, depth, channels + kVectorSlack);
  } else {
    require(depth > 0 && taps * double(channels) == double(depth), "x", "does not fit the weights");
    const size_t panels = (f.columns + kCachePanel - 1) / kCachePanel;
    require_shape(job.weights, "weights", 1, panels, depth, kCachePanel);
    require(has_dense_rows(job.weights), "weights", "have gaps");
  }
  return job;
}

}  // namespace qtool
