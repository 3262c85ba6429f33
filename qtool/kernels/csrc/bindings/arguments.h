// Reads a kernel's keyword arguments, checks them, and keeps their arrays alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "jobs.h"

namespace qtool {

namespace nb = nanobind;

using Types = std::initializer_list<Type>;

inline void require(bool holds, const char* name, const char* complaint) {
  if (!holds) throw std::invalid_argument(std::string(name) + " " + complaint);
}

inline void require_shape(const View& view, const char* name, size_t batch, size_t matrices,
                          size_t rows, size_t columns) {
  const size_t* s = view.shape;
  require(!view.data || (s[0] == batch && s[1] == matrices && s[2] == rows && s[3] == columns),
          name, "has the wrong shape");
}

inline void require_like(const View& view, const char* name, const View& model) {
  require_shape(view, name, model.shape[0], model.shape[1], model.shape[2], model.shape[3]);
}

class Arguments {
 public:
  enum Flags { kRead = 0, kWrite = 1, kOptional = 2, kStrided = 4 };

  explicit Arguments(const nb::kwargs& values) : values_(values) {}

  bool has(const char* name) const { return values_.contains(name) && !values_[name].is_none(); }
  float real(const char* name) const { return nb::cast<float>(values_[name]); }
  bool flag(const char* name) const { return has(name) && nb::cast<bool>(values_[name]); }

  int integer(const char* name, int low, int high) const {
    return int(within(values_[name], name, low, high));
  }

  int zero_point(const char* name, const View& of) const {
    return of.type == Type::s8 ? integer(name, -128, 127) : integer(name, 0, 255);
  }

  View view(const char* name, size_t rank, Types types, int flags = kRead) {
    View view{};
    if ((flags & kOptional) && !has(name)) return view;
    const auto array = flags & kWrite ? nb::ndarray<nb::ro>(fetch<nb::ndarray<>>(name))
                                      : fetch<nb::ndarray<nb::ro>>(name);
    require(array.device_type() == nb::device::cpu::value, name, "is not in main memory");
    require(array.ndim() == rank, name, "has the wrong rank");
    bool known = false;
    for (const Type type : types) {
      if (array.dtype() == dtype_of(type)) view.type = type, known = true;
    }
    require(known, name, "has the wrong type");
    view.data = static_cast<uint8_t*>(const_cast<void*>(array.data()));
    require(view.data && reinterpret_cast<uintptr_t>(view.data) % array.itemsize() == 0, name,
            "is not aligned");
    for (size_t axis = 0; axis < 4; ++axis) {
      const bool real_axis = axis + rank >= 4;
      view.shape[axis] = real_axis ? array.shape(axis + rank - 4) : 1;
      require(view.shape[axis] < size_t{1} << 40, name, "is too large");
      const ptrdiff_t step = view.shape[axis] > 1 ? array.stride(axis + rank - 4) : axis == 3;
      view.stride[axis] = step * ptrdiff_t(array.itemsize());
    }
    require((flags & kStrided) || array.size() == 0 || size_t(view.stride[3]) == array.itemsize(),
            name, "is not dense along its last axis");
    arrays_.push_back(array);
    return view;
  }

  template <class T>
  T* vector(const char* name, Type type, size_t size, int flags = kRead) {
    const View found = view(name, 1, {type}, flags);
    require(!found.data || found.shape[3] >= size, name, "is too short");
    return reinterpret_cast<T*>(found.data);
  }

  // Per-channel vectors, with their slack.
  const float* floats(const char* name, size_t channels, int flags = kRead) {
    return vector<float>(name, Type::f32, channels + kVectorSlack, flags);
  }
  const int32_t* ints(const char* name, size_t channels, int flags = kRead) {
    return vector<int32_t>(name, Type::i32, channels + kVectorSlack, flags);
  }

  // (zero point, low, high, signed)
  Codes codes(const char* name) const {
    const nb::tuple fields = nb::cast<nb::tuple>(values_[name]);
    require(fields.size() == 4, name, "needs four fields");
    const int offset = nb::cast<bool>(fields[3]) ? 128 : 0;
    const auto field = [&](size_t i) {
      return int(within(fields[i], name, -offset, 255 - offset)) + offset;
    };
    return {field(0), field(1), field(2), uint8_t(offset)};
  }

  Quantizer quantizer(const View& out, size_t channels) {
    if (!out.data || out.type == Type::f32) return {};
    const size_t mask = flag("uniform") ? 0 : ~size_t{0}, size = channels & mask;
    return {floats("shift", size),
            floats("multiplier", size),
            floats("scales", size),
            floats("zeros", size, kOptional),
            mask,
            codes("quantized")};
  }

  Params params(const View& x) {
    return {real("x_scale"), zero_point("x_zero", x),
            vector<float>("params", Type::f32, 2, kOptional)};
  }

  // Seven triples, in the order of Window's fields. They must describe these two views.
  Window window(const View& x, const View& out) const {
    const nb::tuple numbers = nb::cast<nb::tuple>(values_["window"]);
    require(numbers.size() == 21, "window", "needs 21 numbers");
    Window w{};
    ptrdiff_t* fields[] = {w.input, w.output, w.kernel, w.stride, w.dilation, w.before, w.after};
    for (size_t i = 0; i < 21; ++i) {
      const bool may_be_zero = i < 3 || i >= 15;
      fields[i / 3][i % 3] = ptrdiff_t(within(numbers[i], "window", may_be_zero ? 0 : 1, 1 << 30));
    }
    const double images = double(out.shape[2]) / volume(w.output);
    require(images == double(size_t(images)) && images * volume(w.output) == double(out.shape[2]) &&
                images * volume(w.input) == double(x.shape[2]),
            "window", "does not fit the images");
    return w;
  }

  static double volume(const ptrdiff_t* sides) {
    return double(sides[0]) * double(sides[1]) * double(sides[2]);
  }

  std::vector<nb::ndarray<nb::ro>> release() { return std::move(arrays_); }

 private:
  template <class Array>
  Array fetch(const char* name) const {
    Array array;
    require(has(name) && nb::try_cast(values_[name], array, false), name, "is not a usable array");
    return array;
  }

  static int64_t within(nb::handle value, const char* name, int64_t low, int64_t high) {
    int64_t number = 0;
    require(nb::try_cast(value, number) && number >= low && number <= high, name,
            "is out of range");
    return number;
  }

  static nb::dlpack::dtype dtype_of(Type type) {
    switch (type) {
      case Type::u8:
        return nb::dtype<uint8_t>();
      case Type::s8:
        return nb::dtype<int8_t>();
      case Type::i32:
        return nb::dtype<int32_t>();
      case Type::i64:
        return nb::dtype<int64_t>();
      default:
        return nb::dtype<float>();
    }
  }

  const nb::kwargs& values_;
  std::vector<nb::ndarray<nb::ro>> arrays_;
};

}  // namespace qtool
