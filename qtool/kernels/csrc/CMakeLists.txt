cmake_minimum_required(VERSION 3.18)
project(qtool_kernels LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
option(QTOOL_PYTHON "Build the Python extension, not only the kernel library" ON)

find_package(Threads REQUIRED)
add_library(qtool_kernels STATIC cpu.cpp dispatch.cpp pool.cpp statistics.cpp isa/scalar.cpp)
target_include_directories(qtool_kernels PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(qtool_kernels PUBLIC Threads::Threads)

# Results are exact only if the compiler never fuses a multiply and an add by itself.
if(MSVC)
  target_compile_options(qtool_kernels PRIVATE /W3 /fp:precise)
else()
  target_compile_options(qtool_kernels PRIVATE -O2 -Wall -Wextra -ffp-contract=off -fno-math-errno)
endif()
# Plain loops, which GCC vectorizes only at this level.
if(NOT MSVC)
  set_source_files_properties(statistics.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()
# These passes reorder the micro-kernels until their accumulators no longer fit in registers.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(qtool_kernels PRIVATE -fno-tree-ter -fno-tree-reassoc -fno-schedule-insns2)
endif()

# Compiles isa/NAME.cpp with its own instruction set and enters it in the dispatch table.
function(qtool_add_isa name gnu_flags msvc_flags)
  string(TOUPPER ${name} upper)
  target_sources(qtool_kernels PRIVATE isa/${name}.cpp)
  target_compile_definitions(qtool_kernels PRIVATE QTOOL_HAS_${upper})
  if(MSVC)
    set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_FLAGS "${msvc_flags}")
  else()
    set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_FLAGS "${gnu_flags}")
  endif()
endfunction()

# Ask the compiler: CMAKE_SYSTEM_PROCESSOR names the host in some cross builds.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("
  #if !(defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC)))
  #error
  #endif
  int main() {}" QTOOL_X86_64)
if(QTOOL_X86_64)
  qtool_add_isa(avx2 "-mavx2 -mfma" "/arch:AVX2")
endif()

if(QTOOL_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native bindings/module.cpp)
  target_link_libraries(_native PRIVATE qtool_kernels)
  install(TARGETS _native LIBRARY DESTINATION qtool/kernels)
endif()
