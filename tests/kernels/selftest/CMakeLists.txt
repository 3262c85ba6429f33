# The kernels' self-test, which needs no Python. .ci/selftest builds it for each platform.
cmake_minimum_required(VERSION 3.18)
project(qtool_selftest LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
option(QTOOL_EMULATE "Run the AVX-512 and VNNI paths on AVX2" OFF)
option(QTOOL_COMPACT "Compile the kernels quickly, not to run quickly" OFF)

set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../../qtool/kernels/csrc)
set(QTOOL_PYTHON OFF CACHE BOOL "")
add_subdirectory(${csrc} kernels)
add_executable(selftest main.cpp trial.cpp layers.cpp blocks.cpp elementwise.cpp floats.cpp formulas.cpp)
target_link_libraries(selftest PRIVATE qtool_kernels)
if(NOT MSVC)
  target_compile_options(selftest PRIVATE -O1 -Wall -Wextra -ffp-contract=off)
endif()

if(QTOOL_COMPACT)
  target_compile_options(qtool_kernels PRIVATE -O1 -fno-inline-functions
                         "SHELL:-include \"${CMAKE_CURRENT_SOURCE_DIR}/compact.h\"")
endif()

if(QTOOL_EMULATE)
  target_compile_definitions(selftest PRIVATE QTOOL_EMULATE)
  set_source_files_properties(
    ${csrc}/isa/avx512.cpp ${csrc}/isa/avxvnni.cpp ${csrc}/isa/avx512vnni.cpp
    TARGET_DIRECTORY qtool_kernels
    PROPERTIES COMPILE_FLAGS
               "-mavx2 -mfma -mf16c -include \"${CMAKE_CURRENT_SOURCE_DIR}/emulated_x86.h\"")
endif()
