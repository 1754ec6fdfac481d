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
  cpu/kernels/short.cpp
  cpu/kernels/softmax.cpp
  cpu/kernels/staging.cpp
  cpu/kernels/statistics.cpp)
target_link_libraries(attnc_cpu_kernels PRIVATE attnc_dsl)
target_compile_options(attnc_cpu_kernels PRIVATE ${ATTNC_UNOPTIMISED})

add_library(attnc_emit OBJECT
  base/process.cpp
  emit/data_object.cpp
  emit/elf_edits.cpp
  emit/generate.cpp
  emit/header.cpp
  emit/library.cpp
  emit/object_cache.cpp
  lower/cutter.cpp
  lower/relocate.cpp)
target_link_libraries(attnc_emit PRIVATE attnc_dsl)
target_compile_options(attnc_emit PRIVATE ${ATTNC_UNOPTIMISED})

add_library(attnc_cuda_absent OBJECT EXCLUDE_FROM_ALL emit/cuda_absent.cpp)
target_link_libraries(attnc_cuda_absent PRIVATE attnc_spec)

# Joins the CPU's generator with a CUDA back end. The cache of objects tells generators apart by a
# hash of their compiled code, which misses no header and no flag.
function(attnc_add_compiler target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "OBJECTS;LIBRARIES")
  set(objects attnc_cpu_kernels attnc_emit ${arg_OBJECTS})
  set(libraries attnc_spec attnc_dsl attnc_schedules ${arg_LIBRARIES})
  list(TRANSFORM objects REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE object_files)
  list(TRANSFORM libraries REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE library_files)
  add_custom_command(
    OUTPUT ${target}_hash.c
    COMMAND ${CMAKE_COMMAND} -DOUTPUT=${target}_hash.c "-DFILES=${object_files};${library_files}"
            -P ${PROJECT_SOURCE_DIR}/tools/cmake/generator_hash.cmake
    DEPENDS ${objects} ${object_files} ${libraries}
    VERBATIM)
  add_library(${target} STATIC EXCLUDE_FROM_ALL ${target}_hash.c ${object_files})
  target_link_libraries(${target} PUBLIC attnc_dsl attnc_schedules PRIVATE attnc_cores ${arg_LIBRARIES})
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF LINKER_LANGUAGE CXX)
endfunction()

attnc_add_compiler(attnc_cpu_compiler OBJECTS attnc_cuda_absent)
if(ATTNC_HAS_CUDA)
  add_subdirectory(cuda)
  attnc_add_compiler(attnc_compiler OBJECTS attnc_cuda_kernels attnc_tensor_cores LIBRARIES attnc_tile)
else()
  add_library(attnc_compiler ALIAS attnc_cpu_compiler)
endif()
