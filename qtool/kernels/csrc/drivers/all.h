// Every driver, and the table of them. The order matters: later files use earlier ones.

#include "blocks.h"
#include "table.h"
#include "windows.h"

#include "vector_math.h"

#include "elementwise.h"
#include "epilogue.h"

#include "block_tile.h"

#include "arithmetic.h"
#include "attention.h"
#include "block_gemm.h"
#include "depthwise.h"
#include "float_gemm.h"
#include "gather.h"
#include "gemm.h"
#include "pack.h"
#include "pooling.h"
#include "rows.h"

#include "cached_attention.h"
#include "formula.h"

#include "float_conv.h"
#include "recurrent.h"

constexpr Isa kDrivers = {kPanelColumns,
                          Multiplier::survey_bytes,
                          pack,
                          Winograd::suits,
                          gemm,
                          depthwise,
                          convert,
                          dynamic_quantize,
                          quantize_rows,
                          binary,
                          lookup,
                          pooling,
                          layer_norm,
                          softmax,
                          embedding,
                          attention,
                          kBlockPanelColumns,
                          block_gemm,
                          cached_attention,
                          fill_cache,
                          float_gemm,
                          arithmetic,
                          pointwise,
                          float_conv,
                          recurrent};
