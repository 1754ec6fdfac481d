# The runtime without any kernels. generated/ joins it with the stock library.
add_library(attnc_runtime OBJECT
  api/attention.cpp
  api/caches.cpp
  api/environment.cpp
  api/inspect.cpp
  api/layer.cpp
  api/merge.cpp
  api/projection.cpp
  api/prune.cpp
  api/tensor.cpp
  base/error.cpp
  base/matrix.cpp
  base/structs.cpp
  base/tensor.cpp
  call/arithmetic.cpp
  call/indices.cpp
  call/layer/cache_checks.cpp
  call/layer/frequencies.cpp
  call/layer/head_map.cpp
  call/layer/layer_shape.cpp
  call/layer/pruning.cpp
  call/library.cpp
  call/problem.cpp
  call/results.cpp
  call/target.cpp
  cpu/backward/param_gradients.cpp
  cpu/backward/plan.cpp
  cpu/backward/relay.cpp
  cpu/backward/worker.cpp
  cpu/cache/centres.cpp
  cpu/cache/converter.cpp
  cpu/cache/layer_cache.cpp
  cpu/cache/page_pool.cpp
  cpu/cache/paged_cache.cpp
  cpu/cache/saved_cache.cpp
  cpu/cache/storage.cpp
  cpu/dispatch.cpp
  cpu/forward/budgets.cpp
  cpu/forward/kept_values.cpp
  cpu/forward/merge.cpp
  cpu/forward/omitting_walk.cpp
  cpu/forward/plan.cpp
  cpu/forward/task_list.cpp
  cpu/forward/worker.cpp
  cpu/inspect/statistics.cpp
  cpu/inspect/tile_census.cpp
  cpu/inspect/weights.cpp
  cpu/layer/head_steps.cpp
  cpu/layer/latent_attention.cpp
  cpu/layer/layer.cpp
  cpu/layer/ordinary_attention.cpp
  cpu/layer/padding.cpp
  cpu/layer/run.cpp
  cpu/projection/activations.cpp
  cpu/projection/linear.cpp
  cpu/projection/packed_weights.cpp
  cpu/projection/rounding.cpp
  cpu/tiles/key_block.cpp
  cpu/tiles/key_source.cpp
  cpu/tiles/mask_summary.cpp
  cpu/tiles/quarantine.cpp
  cpu/tiles/query_rows.cpp
  cpu/tiles/scorer.cpp
  cpu/tiles/staged.cpp
  cpu/tiles/visibility.cpp
  cuda/backward.cpp
  cuda/device.cpp
  cuda/driver.cpp
  cuda/launch.cpp
  cuda/layer/cache.cpp
  cuda/layer/call.cpp
  cuda/layer/layer.cpp
  cuda/layer/linear.cpp
  cuda/layer/memory.cpp
  cuda/merge.cpp
  cuda/plan.cpp
  threads/cores.cpp
  threads/pool.cpp)

# A vector load of fields that were just stored one by one stalls, and short heads feel each stall.
target_compile_options(attnc_runtime PRIVATE -fno-tree-slp-vectorize)

# The reader of models has objects of its own, so a static link takes it only if it is called.
add_library(attnc_models OBJECT
  api/model.cpp
  model/config.cpp
  model/families.cpp
  model/files/array.cpp
  model/files/checkpoint.cpp
  model/files/folder.cpp
  model/files/safetensors.cpp
  model/layer_file.cpp
  model/layer_types.cpp
  model/loading.cpp
  model/model.cpp
  model/rope.cpp
  model/settings.cpp
  model/tensors.cpp)
target_link_libraries(attnc_models PRIVATE attnc_json)
target_compile_options(attnc_models PRIVATE -O1)

foreach(objects attnc_runtime attnc_models)
  target_include_directories(${objects} PUBLIC include)
  target_link_libraries(${objects} PRIVATE attnc_fmt)
  # One object without the CET note would turn the protection off for a whole application.
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    target_compile_options(${objects} PRIVATE -fcf-protection=full)
  endif()
endforeach()

# The generator counts cores as the runtime does, but is built first. The file stays an object of
# its own, so that a program with both libraries links it once.
add_library(attnc_cores STATIC EXCLUDE_FROM_ALL threads/cores.cpp)
set_source_files_properties(threads/cores.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
