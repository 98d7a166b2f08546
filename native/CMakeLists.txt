cmake_minimum_required(VERSION 3.18)
project(fluxlet LANGUAGES NONE)

option(FLUXLET_WERROR "Turn warnings on, and treat them as errors" OFF)
option(FLUXLET_TESTS "Build the stand-alone kernel tests, which need no XLA" OFF)
set(FLUXLET_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize")

if(SKBUILD AND NOT FLUXLET_WERROR)
  include(optional_build.cmake)
  return()
endif()
enable_language(CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)
link_libraries(Threads::Threads)
include_directories(.)
add_compile_options(-ffp-contract=fast -fno-math-errno)
# An installation shows no warnings, and looking for them takes time.
if(FLUXLET_WERROR)
  add_compile_options(-Wall -Wextra -Werror)
endif()
if(FLUXLET_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${FLUXLET_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${FLUXLET_SANITIZE})
endif()

# Each instruction set gets a library of its own, so the linker can never lend an AVX-512 copy of an
# inline function to the baseline.
set(flags_avx2 -mavx2 -mfma -mf16c)
set(flags_avx512 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma)
set(flags_neon -DFLUXLET_NEON)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(FLUXLET_ISAS baseline avx2 avx512 CACHE STRING "Instruction sets to build")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(FLUXLET_ISAS baseline neon CACHE STRING "Instruction sets to build")
else()
  set(FLUXLET_ISAS baseline CACHE STRING "Instruction sets to build")
endif()

file(GLOB kernel_sources CONFIGURE_DEPENDS *.cc */*.cc)
list(FILTER kernel_sources EXCLUDE REGEX "/(allocator|ffi|tests)/[^/]*$|/simd/cpu.cc$")
add_library(cpu OBJECT simd/cpu.cc)

# The bfloat16 instructions are in one file, and are chosen as it runs. Assemblers from before 2021
# lack them.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles([[int main() { asm("tdpbf16ps %tmm2, %tmm1, %tmm0"); }]] FLUXLET_X86_BF16)
# Clang forgets an extension at the end of each asm statement.
check_cxx_source_compiles([[int main() { asm(R"(.arch_extension bf16
  bfdot v0.4s, v1.8h, v2.8h)"); }]] FLUXLET_ARM_BF16)
foreach(instructions FLUXLET_X86_BF16 FLUXLET_ARM_BF16)
  if(${instructions})
    set_property(SOURCE bf16/instructions.cc PROPERTY COMPILE_DEFINITIONS ${instructions})
  endif()
endforeach()

if(FLUXLET_TESTS)
  enable_testing()
  file(GLOB test_sources CONFIGURE_DEPENDS tests/*.cc)
  add_library(tests OBJECT ${test_sources})
else()
  if(NOT XLA_INCLUDE_DIR)
    find_package(Python REQUIRED COMPONENTS Interpreter)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c
              "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
      OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE)
    set(XLA_INCLUDE_DIR ${jaxlib_dir}/include)
  endif()
  add_library(ffi OBJECT ffi/handler.cc)
  target_include_directories(ffi SYSTEM PRIVATE ${XLA_INCLUDE_DIR})
endif()

foreach(isa IN LISTS FLUXLET_ISAS)
  if(FLUXLET_TESTS)
    set(target kernel_tests_${isa})
    add_executable(${target} ${kernel_sources})
    target_link_libraries(${target} PRIVATE cpu tests)
    add_test(NAME ${isa} COMMAND ${target})
    set_tests_properties(${isa} PROPERTIES ENVIRONMENT FLUXLET_ISA=${isa} SKIP_RETURN_CODE 77)
  else()
    set(target fluxlet_${isa})
    add_library(${target} MODULE ${kernel_sources})
    target_link_libraries(${target} PRIVATE cpu ffi)
    install(TARGETS ${target} LIBRARY DESTINATION fluxlet/ops/kernels/cpu)
  endif()
  target_compile_options(${target} PRIVATE ${flags_${isa}})
  # For most files, reading these and the standard headers in them is longer work than the rest.
  target_precompile_headers(${target} PRIVATE <algorithm> <numeric> kernel.h simd/half.h)
endforeach()

add_subdirectory(allocator)
