// The first include of every isa/NAME.cpp. Everything that follows it there, drivers included,
// goes in an unnamed namespace and uses no templates or inline functions of the standard library:
// otherwise the linker could keep one ISA's copy of a function for all of them.
//
// An ISA defines vectors of kLanes lanes, F of float and I of int32, as isa/scalar.cpp documents.
// Then it includes common.h, a multiply_*.h, and all.h.
#pragma once

#include <float.h>
#include <math.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "jobs.h"
#include "tasks.h"

// Adding this, 1.5 * 2^23, rounds away the fraction of a float below 2^22.
constexpr float kRounder = 12582912.f;

#ifdef _MSC_VER
#define QTOOL_INLINE __forceinline
#define QTOOL_NOINLINE __declspec(noinline)
#define QTOOL_UNROLL
#define QTOOL_UNROLL_WIDE
#else
#define QTOOL_INLINE inline __attribute__((always_inline))
#define QTOOL_NOINLINE __attribute__((noinline))
#define QTOOL_UNROLL _Pragma("GCC unroll 16")
#define QTOOL_UNROLL_WIDE _Pragma("GCC unroll 32")
#endif
