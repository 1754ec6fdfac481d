set(generated "")
function(attnc_tablegen output action)
  add_custom_command(
    OUTPUT ${output}
    COMMAND mlir-tblgen ${action} "-I$<JOIN:${MLIR_INCLUDE_DIRS},;-I>" ${CMAKE_CURRENT_SOURCE_DIR}/dialect.td -o ${output}
    DEPENDS dialect.td
    COMMAND_EXPAND_LISTS VERBATIM)
  set(generated ${generated} ${output} PARENT_SCOPE)
endfunction()
attnc_tablegen(dialect.h.inc -gen-dialect-decls)
attnc_tablegen(dialect.cpp.inc -gen-dialect-defs)
attnc_tablegen(layouts.h.inc -gen-attrdef-decls)
attnc_tablegen(layouts.cpp.inc -gen-attrdef-defs)
attnc_tablegen(ops.h.inc -gen-op-decls)
attnc_tablegen(ops.cpp.inc -gen-op-defs)
add_custom_target(attnc_tile_headers DEPENDS ${generated})

add_library(attnc_tile STATIC
  ../mlir/compile.cpp
  ../mlir/ptx.cpp
  dialect.cpp
  layouts.cpp
  lowering.cpp
  pipeline.cpp
  shared.cpp
  thread.cpp
  sm80/lowering.cpp
  sm90/lowering.cpp
  sm90/overlap.cpp
  sm90/products.cpp
  sm90/ring.cpp
  sm90/specialize.cpp
  sm90/wgmma.cpp)
add_dependencies(attnc_tile attnc_tile_headers)
target_include_directories(attnc_tile SYSTEM PUBLIC ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS} ${CMAKE_CURRENT_BINARY_DIR}/..)
target_link_libraries(attnc_tile PUBLIC MLIR LLVM)
# MLIR tells its classes apart by the addresses of static members, which must be the library's.
set_target_properties(attnc_tile PROPERTIES CXX_VISIBILITY_PRESET default)
target_compile_options(attnc_tile PRIVATE ${ATTNC_UNOPTIMISED})
