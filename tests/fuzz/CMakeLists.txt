add_library(attnc_random_calls STATIC attention_calls.cpp layer_calls.cpp random_call.cpp)
target_link_libraries(attnc_random_calls PUBLIC attnc_test_support)

# Every build compiles the targets. Only one with libFuzzer can link them.
add_library(attnc_fuzz_targets OBJECT targets.cpp)
target_link_libraries(attnc_fuzz_targets PUBLIC attnc_random_calls)
if(CMAKE_CXX_FLAGS MATCHES fuzzer-no-link)
  add_executable(attnc_fuzz)
  target_link_libraries(attnc_fuzz PRIVATE attnc_fuzz_targets)
  target_link_options(attnc_fuzz PRIVATE -fsanitize=fuzzer)
  foreach(target api model npy safetensors shape spec tuning)
    add_test(NAME Fuzz.${target} COMMAND ${PROJECT_SOURCE_DIR}/tools/fuzz ${target} --seeded)
  endforeach()
endif()
