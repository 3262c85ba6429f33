// Formulas and float convolutions. Every path must give the scalar path's bits, which the Python
// tests tie to the NumPy reference.
#include "trial.h"

namespace qtool::selftest {
namespace {

// Slot 0 is left to the caller. Then come a scratch slot, two operands and the result.
Formula any_formula(Trial& t, Shape shape) {
  Formula f{};
  f.matrices = shape.matrices, f.rows = shape.rows, f.columns = shape.columns, f.slot_count = 5;
  f.slots[0].view.type = f.slots[1].view.type = Type::f32;
  for (const size_t i : {2, 3}) {
    View& view = f.slots[i].view = t.reals(shape, 3);
    for (const int axis : {1, 2, 3}) view.stride[axis] *= !t.one_in(3);
  }
  const Type type = t.one_in(2) ? Type::f32 : t.byte_type();
  f.slots[4].view = t.output(type, shape);
  if (type != Type::f32) f.slots[4].codes = t.target(type);
  f.slots[1].written = f.slots[4].written = true;
  f.code[f.length++] = {Instruction::load, 0};
  f.code[f.length++] = {Instruction::store, 1};
  for (int left = t.between(0, 6); left > 0; --left) {
    const auto operation = Instruction::Operation(t.between(Instruction::add, Instruction::sigmoid));
    f.code[f.length++] = {operation, uint8_t(t.between(1, 3))};
  }
  f.code[f.length++] = {type == Type::f32 ? Instruction::store : Instruction::store_codes, 4};
  return f;
}

}  // namespace

void pointwise(Trial& t) {
  const bool is_long = t.one_in(8);
  const Shape shape{1, t.size(2), t.size(is_long ? 2 : 130), is_long ? 4100 : t.size()};
  Formula f = any_formula(t, shape);
  if (t.one_in(2)) {
    const Type type = t.byte_type();
    f.slots[0].view = t.codes(type, shape, 0);
    f.code[0].operation = Instruction::load_codes;
  } else {
    f.slots[0].view = t.reals(shape, 5, true);
  }
  t.isa.pointwise(f, t.pool);
}

void float_conv(Trial& t) {
  FloatConvJob job{};
  job.depthwise = t.one_in(2);
  const Window& w = job.window = t.window(t.pick({1, 2, 2, job.depthwise ? 2 : 3}));
  const size_t images = t.size(2), filters = t.size(), taps = volume(w.kernel);
  const size_t channels = job.depthwise ? filters : t.size(7);
  job.x = t.reals({1, 1, images * volume(w.input), channels}, 2);
  const size_t depth = job.depthwise ? taps : taps * channels;
  const size_t panels = job.depthwise ? 1 : (filters + kCachePanel - 1) / kCachePanel;
  const size_t width = job.depthwise ? filters + kVectorSlack : kCachePanel;
  float* weights = t.array<float>(panels * depth * width);
  for (size_t i = 0; i < panels * depth * width; ++i) weights[i] = t.real(-1, 1);
  const ptrdiff_t row = ptrdiff_t(4 * width);
  job.weights = {reinterpret_cast<uint8_t*>(weights),
                 Type::f32,
                 {1, panels, depth, width},
                 {0, row * ptrdiff_t(depth), row, 4}};
  job.formula = any_formula(t, {1, images, volume(w.output), filters});
  t.isa.float_conv(job, t.pool);
}

}  // namespace qtool::selftest
