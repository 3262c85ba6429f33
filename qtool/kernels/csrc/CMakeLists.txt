cmake_minimum_required(VERSION 3.18)
project(qtool_kernels LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
option(QTOOL_PYTHON "Build the Python extension, not only the kernel library" ON)
set(QTOOL_ISAS "" CACHE STRING "Build only these paths beside the scalar one; empty means all")

find_package(Threads REQUIRED)
add_library(qtool_kernels STATIC block_weights.cpp cpu.cpp dispatch.cpp pool.cpp slabs.cpp
                                 statistics.cpp isa/scalar.cpp)
target_include_directories(qtool_kernels PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(qtool_kernels PUBLIC Threads::Threads)

# Results are exact only if the compiler never fuses a multiply and an add by itself.
if(MSVC AND MSVC_VERSION LESS 1930)
  message(FATAL_ERROR "Before Visual Studio 2022, /fp:precise still fuses. Use a newer one.")
elseif(MSVC)
  target_compile_options(qtool_kernels PRIVATE /W3 /fp:precise)
else()
  target_compile_options(qtool_kernels PRIVATE -O2 -Wall -Wextra -ffp-contract=off -fno-math-errno)
endif()
# Plain loops, which GCC vectorizes only at this level.
if(NOT MSVC)
  set_source_files_properties(block_weights.cpp statistics.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()
# These passes reorder the micro-kernels until their accumulators no longer fit in registers.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(qtool_kernels PRIVATE -fno-tree-ter -fno-tree-reassoc
                         -fno-schedule-insns -fno-schedule-insns2)
endif()

# MinGW's GCC spills wide vectors with aligned moves to a stack that Windows aligns to 16 bytes.
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(qtool_kernels PRIVATE -Wa,-muse-unaligned-vector-move)
endif()

# If the compiler knows the intrinsic in `probe`, compiles isa/NAME.cpp with its own instruction
# set and enters it in the dispatch table.
function(qtool_add_isa name gnu_flags msvc_flags type probe)
  if(QTOOL_ISAS AND NOT name IN_LIST QTOOL_ISAS)
    return()
  endif()
  string(TOUPPER QTOOL_HAS_${name} macro)
  set(CMAKE_REQUIRED_FLAGS "${gnu_flags}")
  if(MSVC)
    set(CMAKE_REQUIRED_FLAGS "${msvc_flags}")
  endif()
  check_cxx_source_compiles("#include <${header}>
    auto probe(${type} x) { return ${probe}; }" ${macro})
  if(${macro})
    target_sources(qtool_kernels PRIVATE isa/${name}.cpp)
    target_compile_definitions(qtool_kernels PRIVATE ${macro})
    set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_FLAGS "${CMAKE_REQUIRED_FLAGS}")
  elseif("$ENV{QTOOL_REQUIRE_NATIVE}")
    message(FATAL_ERROR "This compiler cannot build the ${name} kernels.")
  else()
    message(WARNING "This compiler is too old for the ${name} kernels, so they are left out.")
  endif()
endfunction()

# Ask the compiler: CMAKE_SYSTEM_PROCESSOR names the host in some cross builds.
include(CheckCXXSourceCompiles)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
check_cxx_source_compiles("
  #if !(defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC)))
  #error
  #endif" QTOOL_X86_64)
check_cxx_source_compiles("
  #if !(defined(__aarch64__) || defined(_M_ARM64))
  #error
  #endif" QTOOL_ARM_64)
if(QTOOL_X86_64)
  set(header immintrin.h)
  set(avx2 "-mavx2 -mfma -mf16c")
  set(avx512 "${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl")
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    string(APPEND avx512 " -Wno-uninitialized -Wno-maybe-uninitialized")  # in GCC's own headers
  endif()
  qtool_add_isa(avx2 "${avx2}" /arch:AVX2 __m256i "_mm256_madd_epi16(x, x)")
  qtool_add_isa(avx512 "${avx512}" /arch:AVX512 __m512i "_mm512_madd_epi16(x, x)")
  qtool_add_isa(avxvnni "${avx2} -mavxvnni" /arch:AVX2 __m256i "_mm256_dpbusd_avx_epi32(x, x, x)")
  qtool_add_isa(avx512vnni "${avx512} -mavx512vnni" /arch:AVX512 __m512i
                "_mm512_dpbusd_epi32(x, x, x)")
elseif(QTOOL_ARM_64)
  set(header arm_neon.h)
  qtool_add_isa(neon "" "" int32x4_t "vpaddq_s32(x, x)")
  qtool_add_isa(dotprod -march=armv8.2-a+dotprod "" int8x16_t "vdotq_s32(vdupq_n_s32(0), x, x)")
  qtool_add_isa(i8mm -march=armv8.2-a+i8mm "" int8x16_t
                "vusmmlaq_s32(vdupq_n_s32(0), vdupq_n_u8(1), x)")
endif()
unset(CMAKE_TRY_COMPILE_TARGET_TYPE)

if(QTOOL_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native bindings/module.cpp)
  target_link_libraries(_native PRIVATE qtool_kernels)
  install(TARGETS _native LIBRARY DESTINATION qtool/kernels)
endif()
