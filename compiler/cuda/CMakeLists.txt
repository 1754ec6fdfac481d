add_subdirectory(tile)

add_library(attnc_cuda_kernels OBJECT
  ../emit/cuda_library.cpp
  common/instruction_set.cpp
  common/values.cpp
  common/work.cpp
  halide/block_builder.cpp
  halide/cells.cpp
  halide/device_code.cpp
  halide/merge.cpp
  halide/plain.cpp
  halide/plain_gradient.cpp
  halide/plain_scorer.cpp
  halide/projection.cpp
  halide/resolve.cpp
  halide/scan_mask.cpp
  halide/tokens.cpp)
target_link_libraries(attnc_cuda_kernels PRIVATE attnc_dsl)
target_compile_options(attnc_cuda_kernels PRIVATE ${ATTNC_UNOPTIMISED})
target_compile_definitions(attnc_cuda_kernels PRIVATE ATTNC_MLIR_VERSION="${LLVM_PACKAGE_VERSION}")

# The files that speak both Halide and MLIR.
add_library(attnc_tensor_cores OBJECT
  mlir/scalars.cpp
  mlir/tensor_cores.cpp
  mlir/tile_builder.cpp
  mlir/tile_gradient.cpp
  mlir/tile_projection.cpp
  mlir/tile_scorer.cpp)
target_link_libraries(attnc_tensor_cores PRIVATE attnc_dsl attnc_tile)
target_compile_options(attnc_tensor_cores PRIVATE ${ATTNC_UNOPTIMISED})
set_target_properties(attnc_tensor_cores PROPERTIES CXX_VISIBILITY_PRESET default)
