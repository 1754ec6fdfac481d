attnc_add_library(attnc_custom_kernels SPEC custom.toml TARGETS sm_80 sm_90a)
file(READ custom.toml text)
file(CONFIGURE OUTPUT custom_text.h CONTENT "inline constexpr const char* kCustomText = R\"toml(@text@)toml\";\n" @ONLY)
add_library(attnc_cuda_cases OBJECT cases_test.cpp layer_test.cpp)
target_include_directories(attnc_cuda_cases SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(attnc_cuda_cases PUBLIC attnc_cases attnc_custom_kernels)

if(ATTNC_HAS_CUDA)
  target_sources(attnc_tests PRIVATE driver_test.cpp)
  target_link_libraries(attnc_tests PRIVATE attnc_cuda_cases attnc_stand_in)
endif()

# For a bare machine: it takes whichever driver it finds, and needs neither Halide nor MLIR.
add_executable(attnc_gpu_cases)
target_link_libraries(attnc_gpu_cases PRIVATE attnc_cases attnc_cuda_cases)
target_link_options(attnc_gpu_cases PRIVATE -static-libstdc++ -static-libgcc LINKER:--as-needed)
set_target_properties(attnc_gpu_cases PROPERTIES LINKER_LANGUAGE CXX SKIP_BUILD_RPATH ON)

add_library(attnc_timed MODULE ${PROJECT_SOURCE_DIR}/tools/gpu_check/timed.cpp)
target_link_libraries(attnc_timed PRIVATE attnc::attnc attnc_fmt)
target_link_options(attnc_timed PRIVATE -static-libstdc++ -static-libgcc)
