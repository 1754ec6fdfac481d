find_package(GTest REQUIRED)
add_subdirectory(emulator)

# The cases that need no generator. tools/gpu-check takes them to a real GPU.
add_library(attnc_cases OBJECT
  runtime/attention_test.cpp
  runtime/caches_test.cpp
  runtime/edge_cases_test.cpp
  runtime/layer_test.cpp
  support/gpu.cpp
  support/memory.cpp
  support/tester.cpp)
target_link_libraries(attnc_cases PUBLIC attnc_formats attnc_reference GTest::gmock GTest::gtest_main)
target_compile_options(attnc_cases PUBLIC -Og -fPIC)

add_executable(attnc_tests
  compiler/expressions_test.cpp
  compiler/library_test.cpp
  compiler/schedules_test.cpp
  compiler/tuning_test.cpp
  dsl/spec_test.cpp
  runtime/backward_test.cpp
  runtime/heads_test.cpp
  runtime/threads_test.cpp
  runtime/validation_test.cpp
  support/random_masks.cpp
  tools/shape_test.cpp
  tools/tune_test.cpp)
target_link_libraries(attnc_tests PRIVATE attnc_cases attnc_tools)

if(ATTNC_HAS_CUDA)
  add_subdirectory(cuda)
endif()

include(GoogleTest)
gtest_discover_tests(attnc_tests NO_PRETTY_VALUES PROPERTIES TIMEOUT 600)
