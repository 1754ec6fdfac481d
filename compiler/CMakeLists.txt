# What needs no Halide: targets, schedules and their files.
add_library(attnc_schedules STATIC EXCLUDE_FROM_ALL
  base/files.cpp
  base/machine.cpp
  base/params.cpp
  base/signals.cpp
  base/target.cpp
  schedule/cpu.cpp
  schedule/cuda.cpp
  schedule/space.cpp
  schedule/tuning.cpp
  schedule/tuning_file.cpp)
target_link_libraries(attnc_schedules PUBLIC attnc_spec PRIVATE attnc_json)
target_compile_options(attnc_schedules PRIVATE ${ATTNC_UNOPTIMISED})
if(ATTNC_GENERATOR)
  return()
endif()

add_library(attnc_cpu_kernels OBJECT
  cpu/builder/dot_products.cpp
  cpu/builder/gathers.cpp
  cpu/builder/kernel_builder.cpp
  cpu/builder/operands.cpp
  cpu/builder/prefetcher.cpp
  cpu/builder/shuffles.cpp
  cpu/builder/tiling.cpp
  cpu/kernels/backward.cpp
  cpu/kernels/decode.cpp
  cpu/kernels/integer_decode.cpp
  cpu/kernels/masking.cpp
  cpu/kernels/prefill.cpp
  cpu/kernels/projection.cpp
  cpu/kernels/quantising.cpp
  cpu/kernels/softmax.cpp
  cpu/kernels/staging.cpp
  cpu/kernels/statistics.cpp)
target_link_libraries(attnc_cpu_kernels PRIVATE attnc_dsl)
target_compile_options(attnc_cpu_kernels PRIVATE ${ATTNC_UNOPTIMISED})

add_library(attnc_compiler STATIC
  base/process.cpp
  emit/cet.cpp
  emit/data_object.cpp
  emit/generate.cpp
  emit/header.cpp
  emit/library.cpp
  lower/cutter.cpp
  lower/relocate.cpp
  $<TARGET_OBJECTS:attnc_cpu_kernels>)
target_link_libraries(attnc_compiler PUBLIC attnc_dsl attnc_schedules PRIVATE attnc_cores)
target_compile_options(attnc_compiler PRIVATE ${ATTNC_UNOPTIMISED})

if(ATTNC_HAS_CUDA)
  add_subdirectory(cuda)
else()
  target_sources(attnc_compiler PRIVATE emit/cuda_absent.cpp)
endif()
