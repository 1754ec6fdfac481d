# The execution provider for ONNX Runtime. It needs only the headers, since the program that loads it
# has the library.
add_library(onnxruntime-attnc MODULE
  chain.cpp
  kernel.cpp
  library.cpp
  operators/arithmetic.cpp
  operators/fused.cpp
  operators/graph.cpp
  operators/group_query.cpp
  operators/moves.cpp
  operators/multi_head.cpp
  operators/standard.cpp
  operators/step.cpp
  program.cpp
  provider.cpp
  region.cpp
  trial.cpp
  values/attention.cpp
  values/host.cpp
  values/layer.cpp
  values/layout.cpp
  values/list.cpp
  values/masking.cpp
  values/product.cpp
  values/scores.cpp
  values/tensor.cpp)
target_link_libraries(onnxruntime-attnc PRIVATE attnc::attnc attnc_fmt attnc_onnxruntime)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(onnxruntime-attnc PROPERTIES LINK_DEPENDS ${exports} UNITY_BUILD_MODE GROUP)
target_link_options(onnxruntime-attnc PRIVATE LINKER:--version-script=${exports})

# Each folder is one batch.
get_target_property(sources onnxruntime-attnc SOURCES)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP "onnxruntime_${folder}")
endforeach()
# -O3 would take twice as long to compile, and only the loops over masks and rows need speed.
target_compile_options(onnxruntime-attnc PRIVATE $<$<CONFIG:Release>:-O2> -ftree-vectorize -fopenmp-simd)
install(TARGETS onnxruntime-attnc LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
