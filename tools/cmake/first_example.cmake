# examples/quickstart.c with as little as it needs, which tools/quickstart builds first: a generator
# without CUDA, kernels for this CPU alone, and a runtime that takes them for its stock kernels.
if(ATTNC_GENERATOR)
  return()
endif()

add_executable(attnc_cpu_bootstrap EXCLUDE_FROM_ALL tools/cli/bootstrap.cpp)
target_link_libraries(attnc_cpu_bootstrap PRIVATE attnc_command attnc_cpu_compiler)

set(folder ${PROJECT_BINARY_DIR}/first_example.attnc)
add_custom_command(
  OUTPUT ${folder}/libquickstart.a ${folder}/quickstart.h
  COMMAND ${ATTNC_WITH_CACHE} $<TARGET_FILE:attnc_cpu_bootstrap> generate
          ${PROJECT_SOURCE_DIR}/examples/quickstart.toml --target host --progress -o ${folder}
  DEPENDS attnc_cpu_bootstrap examples/quickstart.toml
  COMMENT "Generating the first example's kernels"
  USES_TERMINAL VERBATIM)

add_executable(first_example examples/quickstart.c ${folder}/quickstart.h)
target_include_directories(first_example PRIVATE ${folder})
target_link_libraries(first_example PRIVATE attnc_runtime ${folder}/libquickstart.a Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(first_example PRIVATE LINKER:--defsym=attnc_stock_library=quickstart_library)
set_target_properties(first_example PROPERTIES EXCLUDE_FROM_ALL $<NOT:$<BOOL:${ATTNC_BUILD_TESTS}>>)
if(ATTNC_BUILD_TESTS)
  add_test(NAME example_first COMMAND first_example)
endif()
