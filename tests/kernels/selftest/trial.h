// One seeded run of one case on one path: its random choices, its arrays and its verdict.
// Every platform must draw the same numbers, so never draw twice in one call's arguments.
#pragma once

#include <initializer_list>
#include <memory>
#include <vector>

#include "jobs.h"
#include "pool.h"

namespace qtool::selftest {

struct Shape {
  size_t batch, matrices, rows, columns;
};

struct Place {
  size_t matrix, row, column, batch = 0;
};

uint8_t* address(const View& view, Place place);
int64_t integer_at(const View& view, Place place);
float real_at(const View& view, Place place);

// The plain definitions. Codes are values of the tensor's own type.
int code_of(float steps, const Codes& codes);
int quantized(float real, const Quantizer& quantizer, size_t channel);
// The input pixel under one tap of one output position, or -1 in the padding.
ptrdiff_t pixel_under(const Window& w, size_t position, size_t tap);
size_t volume(const ptrdiff_t (&sides)[3]);

template <class Function>
void each_place(const View& view, const Function& f) {
  for (size_t b = 0; b < view.shape[0]; ++b) {
    for (size_t m = 0; m < view.shape[1]; ++m) {
      for (size_t r = 0; r < view.shape[2]; ++r) {
        for (size_t c = 0; c < view.shape[3]; ++c) f(Place{m, r, c, b});
      }
    }
  }
}

class Trial {
 public:
  Trial(const Isa& path, Pool& threads, uint64_t seed, bool checked)
      : isa(path), pool(threads), against_loops(checked), state_(seed) {}

  const Isa& isa;
  Pool& pool;
  // Plain loops are slow, so they judge one path, and that path judges the others.
  const bool against_loops;

  int between(int low, int high);
  bool one_in(int n) { return between(1, n) == 1; }
  float real(float low, float high);
  size_t size(size_t most = 130);
  Type byte_type() { return one_in(3) ? Type::s8 : Type::u8; }
  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[between(0, int(options.size()) - 1)];
  }

  // Each has a heap block of exactly its size, so a sanitizer sees the first byte out of bounds.
  template <class T>
  T* array(size_t count) {
    return reinterpret_cast<T*>(allocate(count * sizeof(T)));
  }
  float* floats(size_t channels, float low, float high);
  int32_t* ints(size_t channels, int low, int high);
  View tensor(Type type, Shape shape);
  View output(Type type, Shape shape);
  View codes(Type type, Shape shape, int zero);
  View reals(Shape shape, float spread, bool special = false);

  int zero_point(Type type);
  Params params(Type type);
  Codes target(Type type);
  Quantizer quantizer(Type type, size_t channels);
  const uint8_t* table();
  Window window(int rank);

  void expect(bool holds) { mistakes_ += !holds; }
  void expect_real(const View& out, Place place, float real, const Quantizer& quantizer);
  // Counts mistakes, writes to the gaps between rows included.
  size_t mistakes() const;
  // Every output's elements, with one pattern for all NaNs.
  std::vector<uint32_t> results() const;

 private:
  uint32_t next();
  uint8_t* allocate(size_t bytes);

  uint64_t state_;
  size_t mistakes_ = 0;
  std::vector<std::unique_ptr<uint8_t[]>> blocks_;
  std::vector<View> outputs_;
};

void gemm(Trial&), conv(Trial&), conv_3x3(Trial&), depthwise(Trial&), block_gemm(Trial&);
void convert(Trial&), planar(Trial&), dynamic_quantize(Trial&), quantize_rows(Trial&);
void binary(Trial&), lookup(Trial&);
void pooling(Trial&), embedding(Trial&);
void activation(Trial&), layer_norm(Trial&), softmax(Trial&), attention(Trial&);
void cached_attention(Trial&), float_gemm(Trial&), recurrent(Trial&), arithmetic(Trial&);
void pointwise(Trial&), float_conv(Trial&);

}  // namespace qtool::selftest
