# What needs no Halide: targets, schedules and their files.
add_library(attnc_schedules STATIC EXCLUDE_FROM_ALL
  cpu/schedule.cpp
  cuda/schedule.cpp
  files.cpp
  machine.cpp
  params.cpp
  space.cpp
  target.cpp
  tuning.cpp
  tuning_file.cpp)
target_link_libraries(attnc_schedules PUBLIC attnc_spec PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(attnc_schedules PRIVATE ${ATTNC_UNOPTIMISED})
if(ATTNC_GENERATOR)
  return()
endif()

add_library(attnc_cpu_kernels OBJECT
  cpu/backward.cpp
  cpu/decode.cpp
  cpu/kernel_builder.cpp
  cpu/masking.cpp
  cpu/operands.cpp
  cpu/prefetcher.cpp
  cpu/prefill.cpp
  cpu/projection.cpp
  cpu/shuffles.cpp
  cpu/softmax.cpp
  cpu/staging.cpp
  cpu/statistics.cpp
  cpu/tiling.cpp)
target_link_libraries(attnc_cpu_kernels PRIVATE attnc_dsl)
target_compile_options(attnc_cpu_kernels PRIVATE ${ATTNC_UNOPTIMISED})

add_library(attnc_compiler STATIC
  cutter.cpp
  data_object.cpp
  generate.cpp
  header.cpp
  library.cpp
  process.cpp
  relocate.cpp
  $<TARGET_OBJECTS:attnc_cpu_kernels>)
target_link_libraries(attnc_compiler PUBLIC attnc_dsl attnc_schedules)
target_compile_options(attnc_compiler PRIVATE ${ATTNC_UNOPTIMISED})

if(ATTNC_HAS_CUDA)
  add_subdirectory(cuda)
else()
  target_sources(attnc_compiler PRIVATE cuda/absent.cpp)
endif()
