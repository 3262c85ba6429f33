// What the GEMM driver asks of a Multiplier: a block of rows times one panel of weights.

struct Rows {
  const uint8_t* data;  // each row is readable for `depth` bytes, padded with the zero point
  ptrdiff_t stride;
  size_t count, depth;
  int zero;
};

struct Panel {
  const int8_t* weights;
  const int32_t* centred_start;  // the bias: for a kernel that takes out the zero point itself
  const int32_t* raw_start;      // the bias, less the zero point times the column's sum
};

#ifdef QTOOL_WINOGRAD
constexpr size_t kAcross = kPanelColumns / kLanes;

// For panels whose steps hold four bytes of each column.
QTOOL_INLINE I weights_at(const int8_t* w, size_t step, size_t j) {
  return load(reinterpret_cast<const int32_t*>(w) + step * kPanelColumns + j * kLanes);
}
#endif
