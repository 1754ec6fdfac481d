find_package(GTest REQUIRED)

add_executable(attnc_tests
  compiler/expressions_test.cpp
  compiler/library_test.cpp
  compiler/schedules_test.cpp
  compiler/tuning_test.cpp
  dsl/spec_test.cpp
  runtime/attention_test.cpp
  runtime/caches_test.cpp
  runtime/edge_cases_test.cpp
  runtime/layer_test.cpp
  runtime/threads_test.cpp
  runtime/validation_test.cpp
  support/memory.cpp
  support/tester.cpp
  tools/shape_test.cpp
  tools/tune_test.cpp)
target_link_libraries(attnc_tests PRIVATE attnc_tools GTest::gmock GTest::gtest_main)
target_precompile_headers(attnc_tests PRIVATE <gmock/gmock.h> <gtest/gtest.h> <random>)
target_compile_options(attnc_tests PRIVATE -Og)

include(GoogleTest)
gtest_discover_tests(attnc_tests NO_PRETTY_VALUES PROPERTIES TIMEOUT 600)
