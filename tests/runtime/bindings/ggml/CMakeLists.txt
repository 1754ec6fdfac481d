# Only ggml is built, and without optimisation, because that takes a tenth of llama.cpp's time.
include(ExternalProject)
set(ggml_build ${CMAKE_CURRENT_BINARY_DIR}/ggml)
set(ggml_libraries ${ggml_build}/bin/libggml.so ${ggml_build}/bin/libggml-base.so)
ExternalProject_Add(attnc_test_ggml
  SOURCE_DIR ${ATTNC_LLAMA_SOURCE}
  BINARY_DIR ${ggml_build}
  CMAKE_ARGS --log-level=ERROR -DCMAKE_BUILD_TYPE=None -DGGML_NATIVE=OFF -DGGML_LLAMAFILE=OFF
             -DGGML_CPU_REPACK=OFF -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF
  BUILD_COMMAND ${CMAKE_COMMAND} --build . --target ggml
  BUILD_BYPRODUCTS ${ggml_libraries}
  INSTALL_COMMAND ""
  LOG_CONFIGURE ON
  LOG_BUILD ON
  LOG_OUTPUT_ON_FAILURE ON)

add_executable(attnc_ggml_tests backend_test.cpp)
add_dependencies(attnc_ggml_tests attnc_test_ggml ggml-attnc)
target_include_directories(attnc_ggml_tests SYSTEM PRIVATE ${ATTNC_LLAMA_SOURCE}/ggml/include)
target_link_libraries(attnc_ggml_tests PRIVATE ${ggml_libraries} GTest::gmock GTest::gtest_main)
target_link_options(attnc_ggml_tests PRIVATE LINKER:--export-dynamic-symbol=ggml_tensor_overhead)
target_compile_options(attnc_ggml_tests PRIVATE -Og -fvisibility=default)
target_compile_definitions(attnc_ggml_tests PRIVATE ATTNC_BACK_END="$<TARGET_FILE:ggml-attnc>")
gtest_discover_tests(attnc_ggml_tests)
