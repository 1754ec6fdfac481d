add_library(attnc_spec STATIC EXCLUDE_FROM_ALL
  derivative.cpp
  identifier.cpp
  parser.cpp
  source.cpp
  spec.cpp
  tree_builder.cpp)
target_include_directories(attnc_spec SYSTEM PRIVATE ${ATTNC_TOML_INCLUDE_DIR})
target_link_libraries(attnc_spec PUBLIC attnc_fmt)
target_compile_options(attnc_spec PRIVATE ${ATTNC_UNOPTIMISED})
if(ATTNC_GENERATOR)
  return()
endif()

add_library(attnc_dsl STATIC
  attention.cpp
  dropout.cpp
  gradient.cpp
  interval.cpp
  layer.cpp
  lowering.cpp
  math.cpp
  statistics.cpp
  storage.cpp)
target_link_libraries(attnc_dsl PUBLIC attnc_spec attnc_halide)
target_compile_options(attnc_dsl PRIVATE ${ATTNC_UNOPTIMISED})
