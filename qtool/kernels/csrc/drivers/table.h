// Lookup in a table of 256 bytes. `out` may be `x`.

class Table {
 public:
  explicit Table(const uint8_t* entries) : entries_(entries) {
#ifdef __AVX2__
    for (size_t row = 0; row < 16; ++row) {
      const __m128i above = row % 8 ? row_at(row - 1) : _mm_setzero_si128();
      changes_[row] = _mm256_broadcastsi128_si256(_mm_xor_si128(row_at(row), above));
    }
#endif
  }

  QTOOL_NOINLINE void look_up(uint8_t* out, const uint8_t* x, size_t count) const {
    size_t i = 0;
#ifdef __AVX2__
    // A shuffle reads a row of 16, and gives zero once the index is negative. So each half of the
    // table is the exclusive or of its rows' changes up to the code's own row.
    for (; i + 32 <= count; i += 32) {
      const __m256i codes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(x + i));
      __m256i index = _mm256_and_si256(codes, _mm256_set1_epi8(0x7F));
      __m256i low = _mm256_setzero_si256(), high = low;
      QTOOL_UNROLL
      for (size_t row = 0; row < 8; ++row) {
        low = _mm256_xor_si256(low, _mm256_shuffle_epi8(changes_[row], index));
        high = _mm256_xor_si256(high, _mm256_shuffle_epi8(changes_[8 + row], index));
        index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
      }
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i),
                          _mm256_blendv_epi8(low, high, codes));
    }
#endif
    for (const uint8_t* entries = entries_; i < count; ++i) out[i] = entries[x[i]];
  }

 private:
  const uint8_t* const entries_;
#ifdef __AVX2__
  __m128i row_at(size_t row) const {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(entries_) + row);
  }

  __m256i changes_[16];
#endif
};
