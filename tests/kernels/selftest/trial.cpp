#include "trial.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace qtool::selftest {
namespace {

constexpr uint8_t kFiller = 0x4D;

size_t width_of(Type type) {
  return type == Type::i64 ? 8 : type == Type::i32 || type == Type::f32 ? 4 : 1;
}

template <class T>
T read(const View& view, Place place) {
  T value;
  std::memcpy(&value, address(view, place), sizeof value);
  return value;
}

int lowest_of(Type type) { return type == Type::s8 ? -128 : 0; }

}  // namespace

uint8_t* address(const View& view, Place p) {
  return view.data + ptrdiff_t(p.batch) * view.stride[0] + ptrdiff_t(p.matrix) * view.stride[1] +
         ptrdiff_t(p.row) * view.stride[2] + ptrdiff_t(p.column) * view.stride[3];
}

int64_t integer_at(const View& view, Place place) {
  switch (view.type) {
    case Type::u8: return read<uint8_t>(view, place);
    case Type::s8: return read<int8_t>(view, place);
    case Type::i64: return read<int64_t>(view, place);
    default: return read<int32_t>(view, place);
  }
}

float real_at(const View& view, Place place) { return read<float>(view, place); }

int code_of(float steps, const Codes& codes) {
  const double code = double(std::nearbyint(steps)) + codes.zero;
  return (code > codes.high ? codes.high : code > codes.low ? int(code) : codes.low) - codes.flip;
}

int quantized(float real, const Quantizer& q, size_t channel) {
  const size_t c = channel & q.mask;
  const float steps = (real + q.shift[c]) * q.multiplier[c] / q.scale[c];
  return code_of(q.zero ? std::nearbyint(steps) + q.zero[c] : steps, q.codes);
}

size_t volume(const ptrdiff_t (&sides)[3]) { return size_t(sides[0] * sides[1] * sides[2]); }

ptrdiff_t pixel_under(const Window& w, size_t position, size_t tap) {
  ptrdiff_t pixel = 0, pitch = 1, rest = ptrdiff_t(position), taps = ptrdiff_t(tap);
  for (int axis = 2; axis >= 0; --axis) {
    const ptrdiff_t place = rest % w.output[axis] * w.stride[axis] - w.before[axis] +
                            taps % w.kernel[axis] * w.dilation[axis];
    if (place < 0 || place >= w.input[axis]) return -1;
    pixel += place * pitch;
    pitch *= w.input[axis], rest /= w.output[axis], taps /= w.kernel[axis];
  }
  return pixel + rest * pitch;
}

uint32_t Trial::next() {
  state_ = state_ * 6364136223846793005u + 1442695040888963407u;
  return uint32_t(((state_ ^ state_ >> 29) * 0xBF58476D1CE4E5B9u) >> 32);
}

int Trial::between(int low, int high) {
  return int(low + int64_t(next() * uint64_t(int64_t{high} - low + 1) >> 32));
}

float Trial::real(float low, float high) {
  return low + (high - low) * (float(next() >> 8) / 16777216.f);
}

size_t Trial::size(size_t most) {
  for (;;) {
    const size_t n = pick<size_t>({1, 2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 24, 31, 32, 33, 48, 63,
                                   64, 65, 96, 127, 130});
    if (n <= most) return n;
  }
}

uint8_t* Trial::allocate(size_t bytes) {
  blocks_.emplace_back(new uint8_t[bytes]);
  return static_cast<uint8_t*>(std::memset(blocks_.back().get(), kFiller, bytes));
}

// With no channels, one value fills the slack.
float* Trial::floats(size_t channels, float low, float high) {
  float* values = array<float>(channels + kVectorSlack);
  std::fill_n(values, channels + kVectorSlack, real(low, high));
  std::generate_n(values, channels, [&] { return real(low, high); });
  return values;
}

int32_t* Trial::ints(size_t channels, int low, int high) {
  int32_t* values = array<int32_t>(channels + kVectorSlack);
  std::fill_n(values, channels + kVectorSlack, between(low, high));
  std::generate_n(values, channels, [&] { return between(low, high); });
  return values;
}

View Trial::tensor(Type type, Shape s) {
  const size_t width = width_of(type), gap = one_in(2) ? 0 : 3 * width;
  const size_t row = s.columns * width + gap, matrix = s.rows * row, batch = s.matrices * matrix;
  return {allocate(s.batch * batch - gap),
          type,
          {s.batch, s.matrices, s.rows, s.columns},
          {ptrdiff_t(batch), ptrdiff_t(matrix), ptrdiff_t(row), ptrdiff_t(width)}};
}

View Trial::output(Type type, Shape shape) { return outputs_.emplace_back(tensor(type, shape)); }

View Trial::codes(Type type, Shape shape, int zero) {
  const View view = tensor(type, shape);
  const int low = lowest_of(type), high = low + 255;
  const int spread = pick({0, 6, 25, 50, 255}), spikes = pick({50, 1 << 30});
  each_place(view, [&](Place place) {
    int code = spread ? zero + between(-spread, spread) : one_in(4) ? low : high;
    if (one_in(spikes)) code = high;
    *address(view, place) = uint8_t(std::clamp(code, low, high));
  });
  return view;
}

View Trial::reals(Shape shape, float spread, bool special) {
  using Limits = std::numeric_limits<float>;
  const View view = tensor(Type::f32, shape);
  const bool ties = one_in(3);
  each_place(view, [&](Place place) {
    float x = real(-spread, spread);
    if (ties) x = std::nearbyint(x * 64) / 64;
    if (special && one_in(40)) {
      x = pick({Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(), 3e38f, -3e38f, 1e-42f,
                -0.f, 5e9f});
    }
    std::memcpy(address(view, place), &x, sizeof x);
  });
  return view;
}

int Trial::zero_point(Type type) {
  return lowest_of(type) + pick({0, 0, 255, between(0, 255), 128});
}

Params Trial::params(Type type) {
  const Params fixed{real(0.02f, 0.1f), zero_point(type), nullptr};
  if (!one_in(3)) return fixed;
  float* pair = array<float>(2);
  pair[0] = fixed.scale, pair[1] = float(fixed.zero);
  return {fixed.scale, fixed.zero, pair};
}

Codes Trial::target(Type type) {
  const int zero = zero_point(Type::u8), margin = pick({0, 0, 20});
  return {zero, margin, 255 - margin, uint8_t(-lowest_of(type))};
}

Quantizer Trial::quantizer(Type type, size_t channels) {
  if (type == Type::f32) return {};
  const size_t n = one_in(2) ? channels : 0;
  Quantizer q{floats(n, -0.5f, 0.5f), floats(n, 0.5f, 2.f), floats(n, 0.02f, 0.1f), nullptr,
              n ? ~size_t{0} : 0,     target(type)};
  if (one_in(3)) {  // powers of two make ties
    q.shift = floats(n, 0, 0), q.multiplier = floats(n, 1, 1), q.scale = floats(n, 0.125f, 0.125f);
  }
  if (n && one_in(3)) {
    float* zeros = floats(n, 0, 0);
    std::generate_n(zeros, n, [&] { return float(zero_point(type)); });
    q.zero = zeros, q.codes.zero = q.codes.flip;
  }
  return q;
}

const uint8_t* Trial::table() {
  uint8_t* entries = array<uint8_t>(256);
  std::generate_n(entries, 256, [&] { return uint8_t(between(0, 255)); });
  return entries;
}

Window Trial::window(int rank) {
  Window w{{1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {1, 1, 1}, {}, {}};
  const int square = rank == 2 ? pick({0, 0, 1, 3, 3, 5}) : 0, stride = pick({0, 1, 1, 2});
  for (int axis = 3 - rank; axis < 3; ++axis) {
    w.kernel[axis] = square ? square : between(1, 6 - rank);
    w.stride[axis] = stride ? stride : between(1, 4);
    w.dilation[axis] = square ? 1 : between(1, 3);
    w.before[axis] = square ? square / 2 : between(0, 3);
    w.after[axis] = square ? square / 2 : between(0, 3);
    const ptrdiff_t span = (w.kernel[axis] - 1) * w.dilation[axis] + 1;
    const ptrdiff_t padding = w.before[axis] + w.after[axis];
    const ptrdiff_t least = std::max<ptrdiff_t>(span - padding, 1);
    w.input[axis] = least + between(0, rank == 1 ? 70 : rank == 2 ? 18 : 3);
    w.output[axis] = (w.input[axis] + padding - span) / w.stride[axis] + 1;
  }
  return w;
}

void Trial::expect_real(const View& out, Place place, float real, const Quantizer& q) {
  if (out.type != Type::f32) {
    const size_t matrix = out.shape[1] > 1 && q.mask ? place.matrix : 0;
    return expect(integer_at(out, place) == quantized(real, q, matrix * out.shape[3] + place.column));
  }
  const float got = real_at(out, place);
  expect(got == real || (std::isnan(got) && std::isnan(real)));
}

size_t Trial::mistakes() const {
  size_t count = mistakes_;
  for (const View& out : outputs_) {
    const size_t rows = out.shape[0] * out.shape[1] * out.shape[2];
    for (size_t row = 0; row + 1 < rows; ++row) {
      const uint8_t *gap = address(out, {0, row, out.shape[3]}), *end = address(out, {0, row + 1, 0});
      count += size_t(end - gap - std::count(gap, end, kFiller));
    }
  }
  return count;
}

std::vector<uint32_t> Trial::results() const {
  std::vector<uint32_t> values;
  for (const View& out : outputs_) {
    each_place(out, [&](Place place) {
      const bool nan = out.type == Type::f32 && std::isnan(real_at(out, place));
      values.push_back(nan ? 0x7FC00000u : uint32_t(integer_at(out, place)));
    });
  }
  return values;
}

}  // namespace qtool::selftest
