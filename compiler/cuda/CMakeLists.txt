add_subdirectory(tile)

target_sources(attnc_compiler PRIVATE
  block_builder.cpp
  device_code.cpp
  library.cpp
  merge.cpp
  plain.cpp
  projection.cpp
  resolve.cpp
  values.cpp
  work.cpp)

# The files that speak both Halide and MLIR.
add_library(attnc_tensor_cores OBJECT scalars.cpp tensor_cores.cpp tile_builder.cpp)
target_link_libraries(attnc_tensor_cores PRIVATE attnc_dsl attnc_tile)
target_compile_options(attnc_tensor_cores PRIVATE -O0)
set_target_properties(attnc_tensor_cores PROPERTIES CXX_VISIBILITY_PRESET default)
target_precompile_headers(attnc_tensor_cores PRIVATE <Halide.h> tile/dialect.h)
target_sources(attnc_compiler PRIVATE $<TARGET_OBJECTS:attnc_tensor_cores>)
target_link_libraries(attnc_compiler PRIVATE attnc_tile)
set_source_files_properties(library.cpp TARGET_DIRECTORY attnc_compiler PROPERTIES
  COMPILE_DEFINITIONS ATTNC_MLIR_VERSION="${LLVM_PACKAGE_VERSION}")
