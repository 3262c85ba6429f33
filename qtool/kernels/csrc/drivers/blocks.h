// Blocks of four float vectors: their arithmetic, and reading and writing them.

struct Block {
  F v[4];
};

#define QTOOL_EACH(expression)                               \
  Block result;                                              \
  QTOOL_UNROLL                                               \
  for (size_t i = 0; i < 4; ++i) result.v[i] = (expression); \
  return result

QTOOL_INLINE Block all(float x) { QTOOL_EACH(splat(x)); }
QTOOL_INLINE Block operator+(const Block& a, const Block& b) { QTOOL_EACH(add(a.v[i], b.v[i])); }
QTOOL_INLINE Block operator-(const Block& a, const Block& b) { QTOOL_EACH(sub(a.v[i], b.v[i])); }
QTOOL_INLINE Block operator*(const Block& a, const Block& b) { QTOOL_EACH(mul(a.v[i], b.v[i])); }
QTOOL_INLINE Block operator/(const Block& a, const Block& b) { QTOOL_EACH(divide(a.v[i], b.v[i])); }
QTOOL_INLINE Block at_most(const Block& a, const Block& b) { QTOOL_EACH(at_most(a.v[i], b.v[i])); }
QTOOL_INLINE Block at_least(const Block& a, const Block& b) {
  QTOOL_EACH(at_least(a.v[i], b.v[i]));
}
QTOOL_INLINE Block fused(const Block& a, const Block& b, const Block& c) {
  QTOOL_EACH(fused(a.v[i], b.v[i], c.v[i]));
}
QTOOL_INLINE Block zero_below(const Block& x, float limit, const Block& value) {
  QTOOL_EACH(zero_below(x.v[i], splat(limit), value.v[i]));
}
QTOOL_INLINE Block magnitude(const Block& x) { QTOOL_EACH(magnitude(x.v[i])); }
QTOOL_INLINE Block low_bits_as_exponent(const Block& x) {
  QTOOL_EACH(low_bits_as_exponent(x.v[i]));
}

// Whole blocks, from scratch or from a vector with slack.
QTOOL_INLINE Block block_at(const float* p) { QTOOL_EACH(load(p + i * kLanes)); }
QTOOL_INLINE Block block_at(const int32_t* p) { QTOOL_EACH(to_float(load(p + i * kLanes))); }
QTOOL_INLINE Block block_at(const uint8_t* p, uint8_t flip) {
  QTOOL_EACH(to_float(exclusive_or(widen(p + i * kLanes), splat_int(flip))));
}
QTOOL_INLINE Block difference(const int32_t* a, const int32_t* b) {
  QTOOL_EACH(to_float(sub_int(load(a + i * kLanes), load(b + i * kLanes))));
}
QTOOL_INLINE void put(float* p, const Block& x) {
  QTOOL_UNROLL
  for (size_t i = 0; i < 4; ++i) store(p + i * kLanes, x.v[i]);
}

#undef QTOOL_EACH

// A tensor's last `left` elements may not fill a block: those go by way of a spare one.
template <class T>
QTOOL_INLINE const T* whole(const T* p, size_t left, T (&spare)[kBlock]) {
  if (left >= kBlock) return p;
  QTOOL_UNROLL
  for (size_t i = 0; i < sizeof spare / 4; i += kLanes) {
#ifdef __AVX512BW__
    const I part = _mm512_maskz_loadu_epi8(bytes_below(left * sizeof(T), 4 * i),
                                           reinterpret_cast<const uint8_t*>(p) + 4 * i);
    store(reinterpret_cast<int32_t*>(spare) + i, part);
  }
#else
    store(reinterpret_cast<int32_t*>(spare) + i, splat_int(0));
  }
  copy_short(spare, p, left);
#endif
  return spare;
}

template <class T>
QTOOL_INLINE void put_first(T* p, size_t left, const T (&spare)[kBlock]) {
#ifdef __AVX512BW__
  QTOOL_UNROLL
  for (size_t i = 0; i < sizeof spare; i += 64) {
    _mm512_mask_storeu_epi8(reinterpret_cast<uint8_t*>(p) + i, bytes_below(left * sizeof(T), i),
                            _mm512_loadu_si512(reinterpret_cast<const uint8_t*>(spare) + i));
  }
#else
  copy_short(p, spare, left);
#endif
}

QTOOL_INLINE Block read(const float* p, size_t left) {
  float spare[kBlock];
  return block_at(whole(p, left, spare));
}

QTOOL_INLINE Block read(const uint8_t* p, size_t left, uint8_t flip) {
  alignas(4) uint8_t spare[kBlock];
  return block_at(whole(p, left, spare), flip);
}

QTOOL_INLINE void write(float* p, size_t left, const Block& x) {
  if (left >= kBlock) return put(p, x);
  float spare[kBlock];
  put(spare, x);
  put_first(p, left, spare);
}

// Rounds to even, adds the zero point and clamps.
QTOOL_INLINE void write(uint8_t* p, size_t left, const Block& steps, const Narrower& narrower) {
  uint8_t spare[kBlock];
  narrower.store(left >= kBlock ? p : spare, steps.v[0], steps.v[1], steps.v[2], steps.v[3]);
  if (left < kBlock) put_first(p, left, spare);
}

// rint below 2^22; larger numbers stay large.
QTOOL_INLINE Block rounded(const Block& x) { return x + all(kRounder) - all(kRounder); }

// Writes a float kernel's results as they are, or through a quantizer.
class RealWriter {
 public:
  RealWriter(const View& out, const Quantizer& quantizer)
      : codes_(out.type != Type::f32), quantizer_(quantizer), narrower_(quantizer.codes) {}

  QTOOL_INLINE void write_at(uint8_t* row, size_t column, size_t left, const Block& x,
                             size_t channel) const {
    if (!codes_) return write(reinterpret_cast<float*>(row) + column, left, x);
    const Quantizer& q = quantizer_;
    const size_t c = channel & q.mask;
    Block steps = (x + block_at(q.shift + c)) * block_at(q.multiplier + c) / block_at(q.scale + c);
    if (q.zero) steps = rounded(steps) + block_at(q.zero + c);
    write(row + column, left, steps, narrower_);
  }

 private:
  const bool codes_;
  const Quantizer quantizer_;
  const Narrower narrower_;
};
