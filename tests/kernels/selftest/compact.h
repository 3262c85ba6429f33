// With forced inlining and unrolling, one sanitized path takes minutes to compile.
#include "drivers/prelude.h"

#undef QTOOL_INLINE
#undef QTOOL_UNROLL
#define QTOOL_INLINE inline
#define QTOOL_UNROLL
