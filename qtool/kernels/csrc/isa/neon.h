// 128-bit vectors on 64-bit Arm. isa/scalar.cpp says what each operation must do.

constexpr size_t kLanes = 4;
using F = float32x4_t;
using I = int32x4_t;

QTOOL_INLINE F splat(float x) { return vdupq_n_f32(x); }
QTOOL_INLINE F load(const float* p) { return vld1q_f32(p); }
QTOOL_INLINE void store(float* p, F x) { vst1q_f32(p, x); }
QTOOL_INLINE F add(F a, F b) { return vaddq_f32(a, b); }
QTOOL_INLINE F sub(F a, F b) { return vsubq_f32(a, b); }
QTOOL_INLINE F mul(F a, F b) { return vmulq_f32(a, b); }
QTOOL_INLINE F divide(F a, F b) { return vdivq_f32(a, b); }
QTOOL_INLINE F fused(F a, F b, F c) { return vfmaq_f32(c, a, b); }
QTOOL_INLINE F magnitude(F x) { return vabsq_f32(x); }
// Arm's own minimum and maximum treat NaN and the two zeros differently from x86's.
QTOOL_INLINE F at_most(F x, F limit) { return vbslq_f32(vcltq_f32(x, limit), x, limit); }
QTOOL_INLINE F at_least(F x, F limit) { return vbslq_f32(vcgtq_f32(x, limit), x, limit); }
QTOOL_INLINE F zero_below(F x, F limit, F value) {
  return vreinterpretq_f32_u32(vbicq_u32(vreinterpretq_u32_f32(value), vcltq_f32(x, limit)));
}
QTOOL_INLINE F low_bits_as_exponent(F x) {
  return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23));
}
QTOOL_INLINE float fold_sum(F x) { return vpadds_f32(vadd_f32(vget_low_f32(x), vget_high_f32(x))); }
QTOOL_INLINE float fold_max(F x) { return vmaxvq_f32(x); }

// Compilers may assume that signed lanes never wrap, so sums and products go through unsigned ones.
QTOOL_INLINE uint32x4_t wrapping(I x) { return vreinterpretq_u32_s32(x); }

QTOOL_INLINE I splat_int(int32_t x) { return vdupq_n_s32(x); }
QTOOL_INLINE I load(const int32_t* p) { return vld1q_s32(p); }
QTOOL_INLINE void store(int32_t* p, I x) { vst1q_s32(p, x); }
QTOOL_INLINE I widen(const uint8_t* p) {
  uint32_t four;
  memcpy(&four, p, 4);
  const uint16x8_t words = vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(four)));
  return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(words)));
}
QTOOL_INLINE I add_int(I a, I b) {
  return vreinterpretq_s32_u32(vaddq_u32(wrapping(a), wrapping(b)));
}
QTOOL_INLINE I sub_int(I a, I b) {
  return vreinterpretq_s32_u32(vsubq_u32(wrapping(a), wrapping(b)));
}
QTOOL_INLINE I mul_int(I a, I b) {
  return vreinterpretq_s32_u32(vmulq_u32(wrapping(a), wrapping(b)));
}
QTOOL_INLINE I exclusive_or(I a, I b) { return veorq_s32(a, b); }
QTOOL_INLINE F to_float(I x) { return vcvtq_f32_s32(x); }
QTOOL_INLINE I pair_dot(I a, I b) {
  const int16x8_t x = vreinterpretq_s16_s32(a), y = vreinterpretq_s16_s32(b);
  return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
using Ints = I;
QTOOL_INLINE Ints add_pair_dot(Ints sums, I a, I b) { return add_int(sums, pair_dot(a, b)); }
QTOOL_INLINE I low_nibbles(I x) { return vandq_s32(x, splat_int(0x0F0F0F0F)); }
QTOOL_INLINE I high_nibbles(I x) {
  return vreinterpretq_s32_u8(vshrq_n_u8(vreinterpretq_u8_s32(x), 4));
}
QTOOL_INLINE F load_halves(const uint8_t* p) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p)));
}

// Block-quantized weights for the signed multiplies: nibbles as they are, and bytes less 128.
template <int Bits>
QTOOL_INLINE int8x16_t signed_weights(I quad) {
  const int8x16_t bytes = vreinterpretq_s8_s32(quad);
  return Bits == 4 ? bytes : veorq_s8(bytes, vdupq_n_s8(-128));
}

// Cleared with `= {}`, some of a tile's sums would stay on the stack under GCC.
template <size_t Down, size_t Across>
QTOOL_INLINE void clear(I (&sums)[Down][Across]) {
  QTOOL_UNROLL
  for (size_t r = 0; r < Down; ++r) {
    QTOOL_UNROLL
    for (size_t j = 0; j < Across; ++j) sums[r][j] = splat_int(0);
  }
}

struct Narrower {
  explicit Narrower(const Codes& codes)
      : zero_(vdupq_n_s16(int16_t(codes.zero))),
        low_(vdupq_n_u8(uint8_t(codes.low))),
        high_(vdupq_n_u8(uint8_t(codes.high))),
        flip_(vdupq_n_u8(codes.flip)) {}

  QTOOL_INLINE void store(uint8_t* p, F a, F b, F c, F d) const {
    const uint8x16_t codes = vqmovun_high_s16(vqmovun_s16(words(a, b)), words(c, d));
    vst1q_u8(p, veorq_u8(vminq_u8(vmaxq_u8(codes, low_), high_), flip_));
  }

 private:
  // The conversion saturates, but would turn NaN into zero.
  static QTOOL_INLINE I nearest(F x) { return vcvtnq_s32_f32(vmaxnmq_f32(x, splat(-1024.f))); }

  QTOOL_INLINE int16x8_t words(F a, F b) const {
    return vqaddq_s16(vqmovn_high_s32(vqmovn_s32(nearest(a)), nearest(b)), zero_);
  }

  const int16x8_t zero_;
  const uint8x16_t low_, high_, flip_;
};

struct Pairer {
  Pairer(uint8_t flip, int zero) : flip_(vdupq_n_u8(flip)), zero_(vdupq_n_u8(uint8_t(zero))) {}

  QTOOL_INLINE void store(int32_t* p, const uint8_t* first, const uint8_t* second) const {
    const uint8x16_t a = veorq_u8(vld1q_u8(first), flip_), b = veorq_u8(vld1q_u8(second), flip_);
    store_centred(p, vzip1q_u8(a, b));
    store_centred(p + 2 * kLanes, vzip2q_u8(a, b));
  }

 private:
  QTOOL_INLINE void store_centred(int32_t* p, uint8x16_t pairs) const {
    vst1q_s32(p, vreinterpretq_s32_u16(vsubl_u8(vget_low_u8(pairs), vget_low_u8(zero_))));
    vst1q_s32(p + kLanes, vreinterpretq_s32_u16(vsubl_high_u8(pairs, zero_)));
  }

  const uint8x16_t flip_, zero_;
};
