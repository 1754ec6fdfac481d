add_library(attnc_compiler STATIC
  cpu/decode.cpp
  cpu/kernel_builder.cpp
  cpu/masking.cpp
  cpu/operands.cpp
  cpu/prefetcher.cpp
  cpu/prefill.cpp
  cpu/projection.cpp
  cpu/schedule.cpp
  cpu/shuffles.cpp
  cpu/softmax.cpp
  cpu/staging.cpp
  cpu/statistics.cpp
  cpu/tiling.cpp
  cuda/schedule.cpp
  cutter.cpp
  data_object.cpp
  files.cpp
  generate.cpp
  header.cpp
  library.cpp
  machine.cpp
  params.cpp
  process.cpp
  relocate.cpp
  space.cpp
  target.cpp
  tuning.cpp
  tuning_file.cpp)
target_link_libraries(attnc_compiler PUBLIC attnc_dsl PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(attnc_compiler PRIVATE -O0)
target_precompile_headers(attnc_compiler REUSE_FROM attnc_dsl)

if(ATTNC_HAS_CUDA)
  add_subdirectory(cuda)
else()
  target_sources(attnc_compiler PRIVATE cuda/absent.cpp)
endif()
