// 512-bit vectors with AVX-512 F, BW and DQ. isa/scalar.cpp says what each operation must do.

constexpr size_t kLanes = 16;
using F = __m512;
using I = __m512i;

QTOOL_INLINE F splat(float x) { return _mm512_set1_ps(x); }
QTOOL_INLINE F load(const float* p) { return _mm512_loadu_ps(p); }
QTOOL_INLINE void store(float* p, F x) { _mm512_storeu_ps(p, x); }
QTOOL_INLINE F add(F a, F b) { return _mm512_add_ps(a, b); }
QTOOL_INLINE F sub(F a, F b) { return _mm512_sub_ps(a, b); }
QTOOL_INLINE F mul(F a, F b) { return _mm512_mul_ps(a, b); }
QTOOL_INLINE F divide(F a, F b) { return _mm512_div_ps(a, b); }
QTOOL_INLINE F fused(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
QTOOL_INLINE F magnitude(F x) { return _mm512_andnot_ps(splat(-0.f), x); }
QTOOL_INLINE F at_most(F x, F limit) { return _mm512_min_ps(x, limit); }
QTOOL_INLINE F at_least(F x, F limit) { return _mm512_max_ps(x, limit); }
QTOOL_INLINE F zero_below(F x, F limit, F value) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(x, limit, _CMP_NLT_UQ), value);
}
QTOOL_INLINE F low_bits_as_exponent(F x) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23));
}
QTOOL_INLINE float fold_sum(F x) {
  const __m256 eight = _mm256_add_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1));
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}
QTOOL_INLINE float fold_max(F x) {
  const __m256 eight = _mm256_max_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1));
  const __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

QTOOL_INLINE I splat_int(int32_t x) { return _mm512_set1_epi32(x); }
QTOOL_INLINE I load(const int32_t* p) { return _mm512_loadu_si512(p); }
QTOOL_INLINE void store(int32_t* p, I x) { _mm512_storeu_si512(p, x); }
QTOOL_INLINE I widen(const uint8_t* p) {
  return _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)));
}
QTOOL_INLINE I add_int(I a, I b) { return _mm512_add_epi32(a, b); }
QTOOL_INLINE I sub_int(I a, I b) { return _mm512_sub_epi32(a, b); }
QTOOL_INLINE I mul_int(I a, I b) { return _mm512_mullo_epi32(a, b); }
QTOOL_INLINE I exclusive_or(I a, I b) { return _mm512_xor_si512(a, b); }
QTOOL_INLINE F to_float(I x) { return _mm512_cvtepi32_ps(x); }
QTOOL_INLINE I pair_dot(I a, I b) { return _mm512_madd_epi16(a, b); }
QTOOL_INLINE I low_nibbles(I x) { return _mm512_and_si512(x, _mm512_set1_epi8(0x0F)); }
QTOOL_INLINE I high_nibbles(I x) { return low_nibbles(_mm512_srli_epi16(x, 4)); }
QTOOL_INLINE F load_halves(const uint8_t* p) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)));
}

// The bytes of a vector at `start` that lie before `end`.
QTOOL_INLINE uint64_t bytes_below(size_t end, size_t start) {
  return end >= start + 64 ? ~uint64_t{0} : end > start ? (uint64_t{1} << (end - start)) - 1 : 0;
}

// What x86 has besides, for drivers/multiply_pairs.h and winograd.h. Words are lanes of int16.
#define QTOOL_WINOGRAD
QTOOL_INLINE I add_words(I a, I b) { return _mm512_add_epi16(a, b); }
QTOOL_INLINE I sub_words(I a, I b) { return _mm512_sub_epi16(a, b); }
QTOOL_INLINE I byte_pair_dot(I codes, I weights) { return _mm512_maddubs_epi16(codes, weights); }
QTOOL_INLINE I even_unsigned(I x) { return _mm512_and_si512(x, _mm512_set1_epi16(0xFF)); }
QTOOL_INLINE I odd_unsigned(I x) { return _mm512_srli_epi16(x, 8); }
QTOOL_INLINE I odd_signed(I x) { return _mm512_srai_epi16(x, 8); }
template <int Bits>
QTOOL_INLINE I shift_words(I x) {
  return _mm512_slli_epi16(x, Bits);
}
template <int Bits>
QTOOL_INLINE I shift_left(I x) {
  return _mm512_slli_epi32(x, Bits);
}
template <int Bits>
QTOOL_INLINE I shift_right(I x) {
  return _mm512_srai_epi32(x, Bits);
}
QTOOL_INLINE I even_signed(I x) { return odd_signed(shift_words<8>(x)); }
QTOOL_INLINE I byte_magnitudes(I x) { return _mm512_abs_epi8(x); }

// Lanes of int32. Given __m512i, GCC carries each accumulator round a loop in two registers.
#if defined(__GNUC__) && !defined(__clang__)
using Ints = __v16si;
#else
using Ints = I;
#endif

QTOOL_INLINE Ints add_pair_dot(Ints sums, I a, I b) {
#ifdef QTOOL_VNNI
  return Ints(_mm512_dpwssd_epi32(I(sums), a, b));
#else
  return Ints(add_int(I(sums), pair_dot(a, b)));
#endif
}

// Packing and unpacking work within 128-bit quarters; this 4 x 4 transposition makes up for it.
QTOOL_INLINE I across_quarters(I x) {
  static constexpr int32_t order[] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return _mm512_permutexvar_epi32(load(order), x);
}

struct Narrower {
  explicit Narrower(const Codes& codes)
      : zero_(_mm512_set1_epi16(short(codes.zero))),
        low_(_mm512_set1_epi8(char(codes.low))),
        high_(_mm512_set1_epi8(char(codes.high))),
        flip_(_mm512_set1_epi8(char(codes.flip))) {}

  QTOOL_INLINE void store(uint8_t* p, F a, F b, F c, F d) const {
    const I codes = across_quarters(_mm512_packus_epi16(words(a, b), words(c, d)));
    const I clamped = _mm512_min_epu8(_mm512_max_epu8(codes, low_), high_);
    _mm512_storeu_si512(p, exclusive_or(clamped, flip_));
  }

 private:
  // The conversion turns NaN and all overflow into the lowest integer, so only the top is clamped.
  QTOOL_INLINE I words(F a, F b) const {
    const F top = splat(1024.f);
    const I both = _mm512_packs_epi32(_mm512_cvtps_epi32(_mm512_min_ps(top, a)),
                                      _mm512_cvtps_epi32(_mm512_min_ps(top, b)));
    return _mm512_adds_epi16(both, zero_);
  }

  const I zero_, low_, high_, flip_;
};

struct Pairer {
  Pairer(uint8_t flip, int zero)
      : flip_(_mm512_set1_epi8(char(flip))), zero_(_mm512_set1_epi16(short(zero))) {}

  QTOOL_INLINE void store(int32_t* p, const uint8_t* first, const uint8_t* second) const {
    const I a = spread(first), b = spread(second), nothing = splat_int(0);
    const I low = _mm512_unpacklo_epi8(a, b), high = _mm512_unpackhi_epi8(a, b);
    _mm512_storeu_si512(p, _mm512_sub_epi16(_mm512_unpacklo_epi8(low, nothing), zero_));
    _mm512_storeu_si512(p + 16, _mm512_sub_epi16(_mm512_unpackhi_epi8(low, nothing), zero_));
    _mm512_storeu_si512(p + 32, _mm512_sub_epi16(_mm512_unpacklo_epi8(high, nothing), zero_));
    _mm512_storeu_si512(p + 48, _mm512_sub_epi16(_mm512_unpackhi_epi8(high, nothing), zero_));
  }

 private:
  QTOOL_INLINE I spread(const uint8_t* p) const {
    return across_quarters(exclusive_or(_mm512_loadu_si512(p), flip_));
  }

  const I flip_, zero_;
};
