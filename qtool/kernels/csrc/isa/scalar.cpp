// Portable C++. This file also says what the drivers need of every instruction set.
#include "drivers/prelude.h"

namespace qtool {
namespace {

constexpr size_t kLanes = 1;
using F = float;
using I = uint32_t;  // int32 that wraps

QTOOL_INLINE F splat(float x) { return x; }
QTOOL_INLINE F load(const float* p) { return *p; }
QTOOL_INLINE void store(float* p, F x) { *p = x; }
QTOOL_INLINE F add(F a, F b) { return a + b; }
QTOOL_INLINE F sub(F a, F b) { return a - b; }
QTOOL_INLINE F mul(F a, F b) { return a * b; }
QTOOL_INLINE F divide(F a, F b) { return a / b; }
QTOOL_INLINE F magnitude(F x) { return fabsf(x); }
// If either is NaN, these two give the limit.
QTOOL_INLINE F at_most(F x, F limit) { return x < limit ? x : limit; }
QTOOL_INLINE F at_least(F x, F limit) { return x > limit ? x : limit; }
// NaN is not below.
QTOOL_INLINE F zero_below(F x, F limit, F value) { return x < limit ? 0.f : value; }
// Adds the upper half of the lanes to the lower half until one is left.
QTOOL_INLINE float fold_sum(F x) { return x; }
QTOOL_INLINE float fold_max(F x) { return x; }

QTOOL_INLINE F low_bits_as_exponent(F x) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  bits <<= 23;
  memcpy(&x, &bits, 4);
  return x;
}

// a * b + c, rounded once.
#if defined(FP_FAST_FMAF) || defined(_M_ARM64)
QTOOL_INLINE F fused(F a, F b, F c) { return fmaf(a, b, c); }
#else
// Some C libraries' fmaf rounds twice. Rounding the double to odd makes the second rounding right.
QTOOL_NOINLINE F fused(F a, F b, F c) {
  const double product = double(a) * b;
  double total = product + c;
  const double part = total - product, lost = (product - (total - part)) + (c - part);
  uint64_t bits;
  memcpy(&bits, &total, 8);
  if (bits % 2 == 0 && (lost > 0 || lost < 0)) bits += (lost > 0) == (total > 0) ? 1 : ~uint64_t{0};
  memcpy(&total, &bits, 8);
  return float(total);
}
#endif

QTOOL_INLINE I splat_int(int32_t x) { return I(x); }
QTOOL_INLINE I load(const int32_t* p) { return I(*p); }
QTOOL_INLINE void store(int32_t* p, I x) { memcpy(p, &x, 4); }
QTOOL_INLINE I widen(const uint8_t* p) { return *p; }  // reads kLanes bytes
QTOOL_INLINE I add_int(I a, I b) { return a + b; }
QTOOL_INLINE I sub_int(I a, I b) { return a - b; }
QTOOL_INLINE I mul_int(I a, I b) { return a * b; }
QTOOL_INLINE I exclusive_or(I a, I b) { return a ^ b; }
QTOOL_INLINE F to_float(I x) { return float(int32_t(x)); }
// Each lane holds two int16: the sum of their two products.
QTOOL_INLINE I pair_dot(I a, I b) {
  return I(int16_t(a) * int16_t(b)) + I(int16_t(a >> 16) * int16_t(b >> 16));
}
// An accumulator of such sums.
using Ints = I;
QTOOL_INLINE Ints add_pair_dot(Ints sums, I a, I b) { return add_int(sums, pair_dot(a, b)); }
// Of each byte.
QTOOL_INLINE I low_nibbles(I x) { return x & 0x0F0F0F0F; }
QTOOL_INLINE I high_nibbles(I x) { return x >> 4 & 0x0F0F0F0F; }

// Reads kLanes finite float16.
QTOOL_INLINE F load_halves(const uint8_t* p) {
  uint16_t half;
  memcpy(&half, p, 2);
  const uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
  const F size = exponent ? F(fraction + 1024) * F(1u << (exponent - 1)) : F(fraction);
  return (half >> 15 ? -size : size) / 16777216.f;
}

// Writes four vectors as codes: rounded to even, plus the zero point, clamped. NaN is the lowest.
struct Narrower {
  explicit Narrower(const Codes& codes) : codes_(codes) {}

  QTOOL_INLINE void store(uint8_t* p, F a, F b, F c, F d) const {
    p[0] = code(a), p[1] = code(b), p[2] = code(c), p[3] = code(d);
  }

 private:
  uint8_t code(F x) const {
    x = at_most(at_least(x, float(codes_.low - codes_.zero)), float(codes_.high - codes_.zero));
    return uint8_t((int(x + kRounder - kRounder) + codes_.zero) ^ codes_.flip);
  }

  const Codes codes_;
};

// Turns 4 * kLanes codes of two pixels into lanes of two centred int16, the first pixel's low.
struct Pairer {
  Pairer(uint8_t flip, int zero) : flip_(flip), zero_(zero) {}

  QTOOL_INLINE void store(int32_t* p, const uint8_t* first, const uint8_t* second) const {
    for (size_t i = 0; i < 4; ++i) p[i] = int32_t(centred(first[i]) | centred(second[i]) << 16);
  }

 private:
  I centred(uint8_t code) const { return uint16_t((code ^ flip_) - zero_); }

  const int flip_, zero_;
};

#include "drivers/common.h"

constexpr size_t kTileRows = 2, kPanelColumns = 4, kStep = kUnit;
constexpr bool kSignedInput = false;

template <size_t N>
void tile(const uint8_t* rows, ptrdiff_t stride, const int8_t* weights, size_t depth,
          const int32_t* start, int32_t* out, uintptr_t, size_t) {
  for (size_t r = 0; r < N; ++r) {
    const uint8_t* x = rows + ptrdiff_t(r) * stride;
    for (size_t c = 0; c < kPanelColumns; ++c) {
      I sum = load(start + c);
      for (size_t k = 0; k < depth; k += kStep) {
        const int8_t* w = weights + k * kPanelColumns + c * kStep;
        for (size_t i = 0; i < kStep; ++i) sum += I(int16_t(x[k + i]) * int16_t(w[i]));
      }
      store(out + r * kStrip + c, sum);
    }
  }
}

// The block-quantized product's panel, and the rows and vectors of columns in its tile.
constexpr size_t kBlockPanelColumns = 8, kBlockTileRows = 2, kBlockTileVectors = 2;
using Sums = I;
// What add_unit_dot takes off each weight of 8 bits.
constexpr int kByteOffset = 0;

// Adds a unit's 16 products to each lane. A lane of `quads[i]` holds the unsigned weights, a byte
// each, of the codes from x[4 * i] on. No code is -128.
template <int Bits>
QTOOL_INLINE Sums add_unit_dot(Sums sums, const I (&quads)[4], const int8_t* x) {
  QTOOL_UNROLL
  for (size_t i = 0; i < kUnit; ++i) sums += I(int(quads[i / 4] >> (i % 4 * 8) & 0xFF) * x[i]);
  return sums;
}

#include "drivers/multiply_direct.h"

#include "drivers/all.h"

}  // namespace

extern const Isa kScalar = kDrivers;

}  // namespace qtool
