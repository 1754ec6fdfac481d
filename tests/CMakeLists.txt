if(CMAKE_CROSSCOMPILING)
  # Debian's GoogleTest is built for the host, but comes with its source.
  set(INSTALL_GTEST OFF)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL SYSTEM)
  set_property(TARGET gtest gmock gtest_main APPEND PROPERTY COMPILE_OPTIONS -O0)
else()
  find_package(GTest REQUIRED)
endif()

add_library(attnc_test_support STATIC support/gpu.cpp support/memory.cpp support/tester.cpp)
target_link_libraries(attnc_test_support PUBLIC attnc_formats attnc_reference GTest::gmock GTest::gtest_main)
target_compile_options(attnc_test_support PUBLIC -Og -fPIC)
# Drawing the inputs would otherwise take longer than attending to them.
set_source_files_properties(support/memory.cpp PROPERTIES COMPILE_OPTIONS -O2)

if(NOT ATTNC_GENERATOR AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_executable(attnc_generate_split support/generate_split.cpp)
  target_link_libraries(attnc_generate_split PRIVATE attnc_compiler)
  target_compile_options(attnc_generate_split PRIVATE -O0)
  try_run(runs_every_target compiled
    SOURCE_FROM_CONTENT probe.cpp [[
      #include "runtime/abi/target.h"
      int main() { return attnc::abi::can_run(attnc::abi::Target::avx512_bf16); }]]
    CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${PROJECT_SOURCE_DIR} NO_CACHE)
endif()
# Only a CPU that cannot run the real kernels of bf16 and i8 uses these, which are slow to generate.
if(TARGET attnc_generate_split AND NOT runs_every_target EQUAL 1)
  set(split ${CMAKE_CURRENT_BINARY_DIR}/libattnc_split.a)
  add_custom_command(
    OUTPUT ${split}
    COMMAND ${ATTNC_WITH_CACHE} $<TARGET_FILE:attnc_generate_split> ${CMAKE_CURRENT_BINARY_DIR}
    DEPENDS attnc_generate_split
    COMMENT "Generating AVX-512's kernels in the instructions of AVX2"
    VERBATIM)
  add_custom_target(attnc_split DEPENDS ${split})
  add_dependencies(attnc_test_support attnc_split)
  target_link_libraries(attnc_test_support PRIVATE ${split})
  target_compile_definitions(attnc_test_support PRIVATE ATTNC_HAS_SPLIT_LIBRARY)
endif()

# A program of their own, which is all that ThreadSanitizer builds.
add_executable(attnc_thread_tests runtime/threads/threads_test.cpp)
target_link_libraries(attnc_thread_tests PRIVATE attnc_test_support)

# The cases that tools/gpu-check also takes to a real GPU.
add_library(attnc_cases OBJECT
  runtime/cpu/attention_test.cpp
  runtime/cpu/backward_test.cpp
  runtime/cpu/caches_test.cpp
  runtime/cpu/edge_cases_test.cpp
  runtime/cpu/hidden_test.cpp
  runtime/cpu/layer_kinds_test.cpp
  runtime/cpu/layer_test.cpp
  support/allocations.cpp)
target_link_libraries(attnc_cases PUBLIC attnc_test_support)

add_subdirectory(fuzz)

add_executable(attnc_tests
  compiler/schedule/tuning_test.cpp
  dsl/spec_test.cpp
  runtime/api/hosts_test.cpp
  runtime/api/saving_test.cpp
  runtime/call/validation_test.cpp
  runtime/cpu/arithmetic_test.cpp
  runtime/cpu/blocks_test.cpp
  runtime/cpu/cache_types_test.cpp
  runtime/cpu/heads_test.cpp
  runtime/cpu/paged_cache_test.cpp
  runtime/cpu/sparse_test.cpp
  runtime/cpu/tolerance_test.cpp
  runtime/cpu/unordered_sum_test.cpp
  tools/formats_test.cpp
  tools/shape_test.cpp)
target_link_libraries(attnc_tests PRIVATE attnc_cases attnc_random_calls)
target_compile_definitions(attnc_tests PRIVATE ATTNC_SHARED_RUNTIME="$<TARGET_FILE:attnc_shared>")
add_dependencies(attnc_tests attnc_shared)

if(NOT ATTNC_GENERATOR)
  add_library(attnc_generator_tests OBJECT
    dsl/expressions_test.cpp
    compiler/emit/library_test.cpp
    compiler/schedule/schedules_test.cpp
    support/random_masks.cpp
    tools/tune_test.cpp)
  target_link_libraries(attnc_generator_tests PUBLIC attnc_test_support attnc_tools)
  target_link_libraries(attnc_tests PRIVATE attnc_generator_tests)
  add_subdirectory(emulator)
endif()
if(ATTNC_HAS_CUDA)
  add_subdirectory(compiler/cuda)
endif()
if(ATTNC_HAS_CUDA OR sm_90a IN_LIST ATTNC_STOCK_TARGETS)
  add_subdirectory(runtime/cuda)
endif()

include(GoogleTest)
foreach(program attnc_tests attnc_thread_tests)
  gtest_discover_tests(${program} NO_PRETTY_VALUES DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 600)
endforeach()
if(ATTNC_LLAMA_SOURCE)
  add_subdirectory(runtime/bindings/ggml)
endif()
