add_library(attnc_spec STATIC EXCLUDE_FROM_ALL
  language/derivative.cpp
  language/identifier.cpp
  language/parser.cpp
  language/source.cpp
  language/spec.cpp
  language/tree_builder.cpp)
target_link_libraries(attnc_spec PUBLIC attnc_fmt PRIVATE attnc_toml)
target_compile_options(attnc_spec PRIVATE ${ATTNC_UNOPTIMISED})
if(ATTNC_GENERATOR)
  return()
endif()

add_library(attnc_dsl STATIC
  algorithm/arithmetic.cpp
  algorithm/attention.cpp
  algorithm/blocks.cpp
  algorithm/dropout.cpp
  algorithm/gradient.cpp
  algorithm/layer.cpp
  algorithm/omission.cpp
  algorithm/statistics.cpp
  scalar/internals.cpp
  scalar/interval.cpp
  scalar/lowering.cpp
  scalar/math.cpp
  scalar/storage.cpp)
target_link_libraries(attnc_dsl PUBLIC attnc_spec attnc_halide)
target_compile_options(attnc_dsl PRIVATE ${ATTNC_UNOPTIMISED})
