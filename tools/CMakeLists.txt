add_library(attnc_formats STATIC EXCLUDE_FROM_ALL
  formats/npy.cpp
  formats/shape.cpp)
target_link_libraries(attnc_formats PUBLIC attnc_schedules attnc::attnc attnc_json)
target_compile_options(attnc_formats PRIVATE -O1)

add_library(attnc_reference STATIC EXCLUDE_FROM_ALL
  reference/attention.cpp
  reference/elements.cpp
  reference/evaluate.cpp
  reference/gradient.cpp
  reference/layer.cpp)
target_link_libraries(attnc_reference PUBLIC attnc_schedules attnc::attnc)
# It is most of a test's time, and is not what the sanitizers are there to check.
target_compile_options(attnc_reference PRIVATE -O3 -fno-sanitize=all)
if(ATTNC_GENERATOR)
  return()
endif()

add_library(attnc_command STATIC cli/command.cpp cli/generate.cpp cli/values.cpp formats/depfile.cpp)
target_link_libraries(attnc_command PUBLIC attnc_schedules attnc_cli11)
target_compile_options(attnc_command PUBLIC -O0)

add_executable(attnc_bootstrap cli/bootstrap.cpp)
target_link_libraries(attnc_bootstrap PRIVATE attnc_command attnc_compiler)

add_library(attnc_tools STATIC
  measure/attention_workload.cpp
  measure/backward_workload.cpp
  measure/ceilings.cpp
  measure/gpu.cpp
  measure/layer_workload.cpp
  measure/loaded_library.cpp
  measure/param_values.cpp
  measure/workload.cpp
  tune/duel.cpp
  tune/journal.cpp
  tune/search.cpp
  tune/tuner.cpp)
target_link_libraries(attnc_tools PUBLIC attnc_compiler attnc_formats attnc_reference ${CMAKE_DL_LIBS})
target_compile_options(attnc_tools PRIVATE -O1)
set_source_files_properties(measure/ceilings.cpp PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=fast")

add_executable(attnc_cli
  cli/bench.cpp
  cli/explain.cpp
  cli/info.cpp
  cli/layer.cpp
  cli/main.cpp
  cli/mask_picture.cpp
  cli/model.cpp
  cli/prune.cpp
  cli/run.cpp
  cli/tune.cpp)
set_target_properties(attnc_cli PROPERTIES OUTPUT_NAME attnc)
target_link_libraries(attnc_cli PRIVATE attnc_command attnc_tools)
add_executable(attnc::command ALIAS attnc_cli)

if(ATTNC_BUILD_TESTS)
  find_package(benchmark REQUIRED)
  add_executable(attnc_microbenchmarks benchmarks/kernels.cpp)
  target_link_libraries(attnc_microbenchmarks PRIVATE attnc::attnc attnc_fmt benchmark::benchmark_main)
endif()
