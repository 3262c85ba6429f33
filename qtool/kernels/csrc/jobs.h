// Plain descriptions of the work that an instruction set's drivers do. Whoever fills one in
// vouches for its sizes. This header holds no code, so the linker has nothing to merge.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qtool {

class Pool;

// Every per-channel vector can be read this many entries past its last channel.
constexpr size_t kVectorSlack = 64;
// Packed depth is a whole number of units; overflow limits are kept for chunks of eight units.
constexpr size_t kUnit = 16;
constexpr size_t kChunk = 128;
constexpr size_t kLimitsPerChunk = 128;

enum class Type { u8, s8, i32, i64, f32 };
enum class Gelu { none, erf, tanh };

// Up to four axes, right-aligned, with strides in bytes. The last axis is dense unless noted.
// An absent view has null data.
struct View {
  uint8_t* data;
  Type type;
  size_t shape[4];
  ptrdiff_t stride[4];
};

// Kernels treat int8 codes as uint8 with the top bit flipped: all three numbers are 0 to 255.
struct Codes {
  int zero, low, high;
  uint8_t flip;
};

// Channel c reads entry `c & mask`; with a mask of zero, each vector repeats one value.
struct Quantizer {
  const float *shift, *multiplier, *scale;
  const float* zero;  // per-channel zero points, in place of codes.zero; may be null
  size_t mask;
  Codes codes;
};

// An input's scale and zero point (in its own type), or where to read the pair at run time.
struct Params {
  float scale;
  int zero;
  const float* dynamic;
};

// Depth, height and width. Images are views of [pixels, channels].
struct Window {
  ptrdiff_t input[3], output[3], kernel[3], stride[3], dilation[3], before[3], after[3];
};

struct Epilogue {
  enum Kind { to_int32, to_codes, to_float } kind;
  View out, residual;  // [groups, rows, columns]
  size_t group_step;   // how far the per-column vectors advance from one group to the next
  const int32_t* bias;
  const float* weight_scale;
  // to_codes
  float output_scale;
  Codes codes;
  float own_ratio, residual_ratio;
  int residual_zero;
  Codes sum_codes;
  const uint8_t* table;
  // to_float
  View row_steps;  // [rows, 1], in every group; may be absent
  const float* float_bias;
  Gelu gelu;
  Quantizer quantizer;
};

// int8 weights as [group][panel][padded_depth / step][panel's columns][step], zero-padded.
struct PackedWeights {
  size_t groups, columns, depth, padded_columns, padded_depth;
  int8_t* values;
  int32_t* sums;     // [groups * padded_columns]
  uint16_t* limits;  // kLimitsPerChunk for each started chunk; null if not worth finding
  bool pair_safe;
  bool small_sums;  // no centred sum can reach 2^25
};

struct PackJob {
  View source;  // [groups, columns, taps, channels] with any strides; uint8 is shifted to int8
  PackedWeights* weights;
  uint8_t* surveys;  // with limits: aligned room for Isa::survey_bytes for each thread
};

struct GemmJob {
  View x;  // [groups, rows or pixels, channels]
  Params input;
  bool windowed;
  Window window;
  const PackedWeights* weights;
  const int32_t* weight_zero;  // as int8; null if all are zero
  Epilogue epilogue;
};

// A block's sum of input codes must fit int16, and its sum of products a float's 24 bits.
constexpr size_t kLargestBlock = 256;

// Weights with a scale for each block of each column, as [panel][block], in the order of use.
// A block holds its columns' scales, their zero points, and unsigned codes as [word][column].
// A word is four bytes: four codes, or with 4 bits four in the low nibbles and the next four in
// the high ones. Zero points of 4 bits pair the panel's two halves in the same way.
struct PackedBlocks {
  size_t columns, depth, padded_depth;  // the last block is padded to whole units only
  size_t block_size, blocks;
  int bits;
  int zero;  // of every block, if `zero_bytes` is 0
  bool half_scales;
  size_t panel_columns, panel_bytes;
  size_t scale_bytes, zero_bytes;  // of one block of a panel
  uint8_t* data;
};

struct BlockGemmJob {
  View x;  // [rows, depth] of floats
  const float* multiplier;
  const PackedBlocks* weights;
  Epilogue epilogue;  // to_float, with no integer bias, weight scale or row steps
};

// Strides, dilations and kernel sides beyond these go to the grouped convolution instead.
constexpr ptrdiff_t kDepthwiseReach = 64;

struct DepthwiseJob {
  View x;
  Params input;
  Window window;  // of depth 1
  // Centred int16 pairs of horizontal neighbours: [kernel rows * pairs][weight_stride].
  const int32_t* weights;
  size_t weight_stride;
  Epilogue epilogue;
};

// Dequantize if x holds codes, then GELU or sigmoid, then quantize if out holds codes.
struct ConvertJob {
  View x, out;
  const float* scale;
  const int32_t* zero;
  size_t mask;
  Gelu gelu;
  Quantizer quantizer;
  bool planar;  // float x and 8-bit out are [batch, channels, pixels]; out has any strides
  bool sigmoid;
};

struct Extremes {
  float low, high;
  char keep_apart[120];  // from the next thread's cache line
};

struct DynamicQuantizeJob {
  ConvertJob convert;  // not planar; its scale and zero point are ignored
  float* params;
  Extremes* extremes;  // room for one a thread
  float* scales;       // room for one of the quantizer's vectors
};

// A row's step is the largest of its minimum times `per_low`, its maximum times `per_high`, and
// `least`. The quantizer's scale and per-channel zero points are ignored.
struct QuantizeRowsJob {
  View x, out, steps;  // [rows, channels], and [rows, 1]
  Quantizer quantizer;
  float per_low, per_high, least;
};

struct BinaryJob {
  View a, b, out;
  bool multiply;
  int a_zero, b_zero;
  float a_ratio, b_ratio;  // a product uses the first only
  Codes codes;
};

struct LookupJob {
  View x, out;
  const uint8_t* table;
};

struct PoolingJob {
  View x, out;
  Window window;
  bool average, count_padding;
  Params input;
  float output_scale;
  Codes codes;
};

struct LayerNormJob {
  View x, residual, total, out, codes;  // [rows, channels]
  const float *gamma, *beta;
  float epsilon;
  Quantizer quantizer;
  bool uncentred;  // RMSNorm
};

struct SoftmaxJob {
  View x, out;
};

struct EmbeddingJob {
  View indices, table, out;
  const float* scale;
  const int32_t* zero;
  int64_t* bad_index;  // receives an index that is out of range; rows after it are not written
};

struct AttentionJob {
  View q, k, v, mask, out;  // [batch, heads, tokens, width]
  float scale;
  Quantizer quantizer;
};

// Keys that lie side by side in a cache, and the multiple to which its values' rows are padded.
constexpr size_t kCachePanel = 32;

struct CachedAttentionJob {
  View q, k, v, out;    // [tokens, heads, width]; neighbouring heads of q share one of k and v
  View keys;            // [heads, panels, depth, kCachePanel], with no gaps in a panel
  View values;          // [heads, panels * kCachePanel, padded width], with no gaps in a head
  const int64_t* span;  // tokens in the cache and new ones; nothing is done unless they fit
  float scale;
  size_t window;  // the most keys that a query sees; 0 for all
};

// The first tokens of a cache, from the usual layout. The copies are made in passing.
struct FillCacheJob {
  View k, v, k_copy, v_copy;  // [heads, tokens, width]; the copies may be absent
  View keys, values;          // as above
};

struct FloatGemmJob {
  View x, out;  // [rows, depth] and [rows, columns]
  View panels;  // the weights, as one head of a cache's keys
};

// One direction of an LSTM, or of a GRU that resets after its product. Gates lie in ONNX's order.
struct RecurrentJob {
  View x, out;           // [steps, batch, gates * width] and [steps, batch, width]
  View first_state;      // [batch, width]
  View first_cell, cell;  // likewise; absent in a GRU
  View sums, panels;     // room for a step's product, and its weights, as in a FloatGemmJob
  const float* bias;     // of that product
};

// Floats as [matrices, rows, columns]. An operand's last stride may be 0. A copy ignores `b`.
struct ArithmeticJob {
  enum Kind { copy, sum, difference, product, quotient } kind;
  View a, b, out;
};

constexpr size_t kMostSlots = 80, kMostInstructions = 200;

// Combines the running value with a slot, or moves it from or to one.
struct Instruction {
  enum Operation : uint8_t {
    load, store, add, subtract, multiply, divide, raise, lower, sigmoid, load_codes, store_codes
  } operation;
  uint8_t slot;
};

// With no data, it is scratch if it is written, and otherwise holds a convolution's result.
struct Slot {
  View view;  // [matrices, rows, columns], with any strides
  Codes codes;
  bool written;
};

struct Formula {
  size_t matrices, rows, columns, slot_count, length;
  Slot slots[kMostSlots];
  Instruction code[kMostInstructions];
};

struct FloatConvJob {
  View x;  // [pixels, channels]
  Window window;
  // Panels as in a FloatGemmJob, whose depth is (tap, channel). If depthwise: [taps, channels].
  View weights;
  bool depthwise;
  Formula formula;  // over [images, pixels, filters]
};

// One instruction set's kernels.
struct Isa {
  size_t panel_columns;
  size_t (*survey_bytes)(size_t padded_depth);
  void (*pack)(const PackJob&, Pool&);
  bool (*takes_winograd)(const GemmJob&);
  void (*gemm)(const GemmJob&, Pool&);
  void (*depthwise)(const DepthwiseJob&, Pool&);
  void (*convert)(const ConvertJob&, Pool&);
  void (*dynamic_quantize)(const DynamicQuantizeJob&, Pool&);
  void (*quantize_rows)(const QuantizeRowsJob&, Pool&);
  void (*binary)(const BinaryJob&, Pool&);
  void (*lookup)(const LookupJob&, Pool&);
  void (*pooling)(const PoolingJob&, Pool&);
  void (*layer_norm)(const LayerNormJob&, Pool&);
  void (*softmax)(const SoftmaxJob&, Pool&);
  void (*embedding)(const EmbeddingJob&, Pool&);
  void (*attention)(const AttentionJob&, Pool&);
  size_t block_panel_columns;
  void (*block_gemm)(const BlockGemmJob&, Pool&);
  void (*cached_attention)(const CachedAttentionJob&, Pool&);
  void (*fill_cache)(const FillCacheJob&, Pool&);
  void (*float_gemm)(const FloatGemmJob&, Pool&);
  void (*arithmetic)(const ArithmeticJob&, Pool&);
  void (*pointwise)(const Formula&, Pool&);
  void (*float_conv)(const FloatConvJob&, Pool&);
  void (*recurrent)(const RecurrentJob&, Pool&);
};

}  // namespace qtool
