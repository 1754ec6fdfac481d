target_sources(attnc_tests PRIVATE generated_test.cpp)

add_executable(attnc_tile_opt tile_opt.cpp)
target_link_libraries(attnc_tile_opt PRIVATE attnc_tile)
set_target_properties(attnc_tile_opt PROPERTIES CXX_VISIBILITY_PRESET default)
target_compile_options(attnc_tile_opt PRIVATE -O0 -fPIC)

find_program(ATTNC_FILECHECK FileCheck HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)
foreach(pass assign-layouts allocate-shared pipeline lower-to-threads specialize-warps allocate-panels
             start-products overlap take-turns lower-to-warp-groups)
  set(file ${CMAKE_CURRENT_SOURCE_DIR}/passes/${pass}.mlir)
  add_test(NAME TilePass.${pass} COMMAND bash -o pipefail -c
    [["$0" --tile-$3 --split-input-file --verify-diagnostics "$2" | "$1" "$2"]]
    $<TARGET_FILE:attnc_tile_opt> ${ATTNC_FILECHECK} ${file} ${pass})
endforeach()
add_test(NAME TilePass.verifiers COMMAND
  attnc_tile_opt --split-input-file --verify-diagnostics ${CMAKE_CURRENT_SOURCE_DIR}/passes/verifiers.mlir)
