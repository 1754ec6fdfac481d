# In a folder of its own, so that only what is pointed there takes it for NVIDIA's driver.
add_library(attnc_stand_in SHARED
  arithmetic.cpp barriers.cpp collectives.cpp memory.cpp products.cpp program.cpp stand_in.cpp warp.cpp)
set_target_properties(attnc_stand_in PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand-in)
target_compile_options(attnc_stand_in PRIVATE -march=native -ffp-contract=off -fno-math-errno)
