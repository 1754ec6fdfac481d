# The runtime without any kernels. generated/ joins it with the stock library.
add_library(attnc_runtime OBJECT
  attention_api.cpp
  backward.cpp
  cache.cpp
  cpu.cpp
  cuda/device.cpp
  cuda/driver.cpp
  cuda/launch.cpp
  cuda/layer.cpp
  cuda/plan.cpp
  dispatch.cpp
  division.cpp
  error.cpp
  gradient_worker.cpp
  head_map.cpp
  key_block.cpp
  layer.cpp
  layer_api.cpp
  layer_shape.cpp
  library.cpp
  linear.cpp
  merge.cpp
  plan.cpp
  pool.cpp
  problem.cpp
  prune.cpp
  query_rows.cpp
  relay.cpp
  rotary.cpp
  scorer.cpp
  statistics.cpp
  structs.cpp
  tensor.cpp
  visibility.cpp
  weights.cpp
  worker.cpp)
target_include_directories(attnc_runtime PUBLIC include)
target_link_libraries(attnc_runtime PRIVATE attnc_fmt)
