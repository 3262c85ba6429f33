// 256-bit vectors with AVX2, FMA and F16C. isa/scalar.cpp says what each operation must do.

constexpr size_t kLanes = 8;
using F = __m256;
using I = __m256i;

QTOOL_INLINE F splat(float x) { return _mm256_set1_ps(x); }
QTOOL_INLINE F load(const float* p) { return _mm256_loadu_ps(p); }
QTOOL_INLINE void store(float* p, F x) { _mm256_storeu_ps(p, x); }
QTOOL_INLINE F add(F a, F b) { return _mm256_add_ps(a, b); }
QTOOL_INLINE F sub(F a, F b) { return _mm256_sub_ps(a, b); }
QTOOL_INLINE F mul(F a, F b) { return _mm256_mul_ps(a, b); }
QTOOL_INLINE F divide(F a, F b) { return _mm256_div_ps(a, b); }
QTOOL_INLINE F fused(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
QTOOL_INLINE F magnitude(F x) { return _mm256_andnot_ps(splat(-0.f), x); }
QTOOL_INLINE F at_most(F x, F limit) { return _mm256_min_ps(x, limit); }
QTOOL_INLINE F at_least(F x, F limit) { return _mm256_max_ps(x, limit); }
QTOOL_INLINE F zero_below(F x, F limit, F value) {
  return _mm256_andnot_ps(_mm256_cmp_ps(x, limit, _CMP_LT_OQ), value);
}
QTOOL_INLINE F low_bits_as_exponent(F x) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23));
}
QTOOL_INLINE float fold_sum(F x) {
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}
QTOOL_INLINE float fold_max(F x) {
  const __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

QTOOL_INLINE I splat_int(int32_t x) { return _mm256_set1_epi32(x); }
QTOOL_INLINE I load(const int32_t* p) { return _mm256_loadu_si256(reinterpret_cast<const I*>(p)); }
QTOOL_INLINE void store(int32_t* p, I x) { _mm256_storeu_si256(reinterpret_cast<I*>(p), x); }
QTOOL_INLINE I widen(const uint8_t* p) {
  return _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p)));
}
QTOOL_INLINE I add_int(I a, I b) { return _mm256_add_epi32(a, b); }
QTOOL_INLINE I sub_int(I a, I b) { return _mm256_sub_epi32(a, b); }
QTOOL_INLINE I mul_int(I a, I b) { return _mm256_mullo_epi32(a, b); }
QTOOL_INLINE I exclusive_or(I a, I b) { return _mm256_xor_si256(a, b); }
QTOOL_INLINE F to_float(I x) { return _mm256_cvtepi32_ps(x); }
QTOOL_INLINE I pair_dot(I a, I b) { return _mm256_madd_epi16(a, b); }
QTOOL_INLINE I low_nibbles(I x) { return _mm256_and_si256(x, _mm256_set1_epi8(0x0F)); }
QTOOL_INLINE I high_nibbles(I x) { return low_nibbles(_mm256_srli_epi16(x, 4)); }
QTOOL_INLINE F load_halves(const uint8_t* p) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
}

// What x86 has besides, for drivers/multiply_pairs.h and winograd.h. Words are lanes of int16.
#define QTOOL_WINOGRAD
QTOOL_INLINE I add_words(I a, I b) { return _mm256_add_epi16(a, b); }
QTOOL_INLINE I sub_words(I a, I b) { return _mm256_sub_epi16(a, b); }
QTOOL_INLINE I byte_pair_dot(I codes, I weights) { return _mm256_maddubs_epi16(codes, weights); }
QTOOL_INLINE I even_unsigned(I x) { return _mm256_and_si256(x, _mm256_set1_epi16(0xFF)); }
QTOOL_INLINE I odd_unsigned(I x) { return _mm256_srli_epi16(x, 8); }
QTOOL_INLINE I odd_signed(I x) { return _mm256_srai_epi16(x, 8); }
template <int Bits>
QTOOL_INLINE I shift_words(I x) {
  return _mm256_slli_epi16(x, Bits);
}
template <int Bits>
QTOOL_INLINE I shift_left(I x) {
  return _mm256_slli_epi32(x, Bits);
}
template <int Bits>
QTOOL_INLINE I shift_right(I x) {
  return _mm256_srai_epi32(x, Bits);
}
QTOOL_INLINE I even_signed(I x) { return odd_signed(shift_words<8>(x)); }
QTOOL_INLINE I byte_magnitudes(I x) { return _mm256_abs_epi8(x); }

// Lanes of int32. Given __m256i, GCC carries each accumulator round a loop in two registers.
#if defined(__GNUC__) && !defined(__clang__)
using Ints = __v8si;
#else
using Ints = I;
#endif

QTOOL_INLINE Ints add_pair_dot(Ints sums, I a, I b) {
#ifdef QTOOL_VNNI
  return Ints(_mm256_dpwssd_avx_epi32(I(sums), a, b));
#else
  return Ints(add_int(I(sums), pair_dot(a, b)));
#endif
}

struct Narrower {
  explicit Narrower(const Codes& codes)
      : zero_(_mm256_set1_epi16(short(codes.zero))),
        low_(_mm256_set1_epi8(char(codes.low))),
        high_(_mm256_set1_epi8(char(codes.high))),
        flip_(_mm256_set1_epi8(char(codes.flip))) {}

  QTOOL_INLINE void store(uint8_t* p, F a, F b, F c, F d) const {
    const I packed = _mm256_packus_epi16(words(a, b), words(c, d));
    const I codes = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    const I clamped = _mm256_min_epu8(_mm256_max_epu8(codes, low_), high_);
    _mm256_storeu_si256(reinterpret_cast<I*>(p), _mm256_xor_si256(clamped, flip_));
  }

 private:
  // The conversion turns NaN and all overflow into the lowest integer, so only the top is clamped.
  QTOOL_INLINE I words(F a, F b) const {
    const F top = splat(1024.f);
    const I both = _mm256_packs_epi32(_mm256_cvtps_epi32(_mm256_min_ps(top, a)),
                                      _mm256_cvtps_epi32(_mm256_min_ps(top, b)));
    return _mm256_adds_epi16(both, zero_);
  }

  const I zero_, low_, high_, flip_;
};

struct Pairer {
  Pairer(uint8_t flip, int zero)
      : flip_(_mm256_set1_epi8(char(flip))), zero_(_mm256_set1_epi16(short(zero))) {}

  QTOOL_INLINE void store(int32_t* p, const uint8_t* first, const uint8_t* second) const {
    const I a = spread(first), b = spread(second), nothing = _mm256_setzero_si256();
    const I low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
    I* to = reinterpret_cast<I*>(p);
    _mm256_storeu_si256(to, _mm256_sub_epi16(_mm256_unpacklo_epi8(low, nothing), zero_));
    _mm256_storeu_si256(to + 1, _mm256_sub_epi16(_mm256_unpackhi_epi8(low, nothing), zero_));
    _mm256_storeu_si256(to + 2, _mm256_sub_epi16(_mm256_unpacklo_epi8(high, nothing), zero_));
    _mm256_storeu_si256(to + 3, _mm256_sub_epi16(_mm256_unpackhi_epi8(high, nothing), zero_));
  }

 private:
  // Orders the codes so that unpacking within halves leaves the channels in order.
  QTOOL_INLINE I spread(const uint8_t* p) const {
    const I codes = _mm256_xor_si256(_mm256_loadu_si256(reinterpret_cast<const I*>(p)), flip_);
    return _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
  }

  const I flip_, zero_;
};
