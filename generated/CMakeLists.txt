set(archive ${CMAKE_CURRENT_BINARY_DIR}/libattnc_stock.a)
set(object ${CMAKE_CURRENT_BINARY_DIR}/attnc_stock.o)

set(flags --progress --tuning ${CMAKE_CURRENT_SOURCE_DIR}/tuning.jsonl)
if(NOT ATTNC_STOCK_ANY_MACHINE)
  list(APPEND flags --this-machine-only)
endif()
set(targets ${ATTNC_STOCK_TARGETS})
if(NOT targets AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(targets arm64)
elseif(NOT targets AND ATTNC_HAS_CUDA)
  set(targets x86-64 avx2 avx512 avx512-vnni avx512-bf16 sm_80 sm_90 sm_90a)
endif()
foreach(target IN LISTS targets)
  list(APPEND flags --target ${target})
endforeach()

if(NOT ATTNC_STOCK_CUBINS)
  list(APPEND flags --no-cubins)
endif()

set(generator $<TARGET_FILE:attnc_bootstrap>)
if(ATTNC_GENERATOR)
  set(generator ${ATTNC_GENERATOR})
endif()

if(ATTNC_STOCK_OBJECT)
  set(object ${ATTNC_STOCK_OBJECT})
else()
  # Joined into one object, so that it can go into the runtime's own archive.
  add_custom_command(
    OUTPUT ${object}
    BYPRODUCTS ${archive}
    COMMAND ${ATTNC_WITH_CACHE} ${generator} generate ${CMAKE_CURRENT_SOURCE_DIR}/stock.toml
            -o ${CMAKE_CURRENT_BINARY_DIR} ${flags}
    COMMAND ${CMAKE_LINKER} -r --whole-archive ${archive} -o ${object}
    DEPENDS ${generator} stock.toml tuning.jsonl
    COMMENT "Generating the stock kernels"
    USES_TERMINAL VERBATIM)
endif()
add_custom_target(attnc_stock DEPENDS ${object})

function(attnc_add_runtime target kind)
  add_library(${target} ${kind} $<TARGET_OBJECTS:attnc_runtime> $<TARGET_OBJECTS:attnc_models> ${object})
  add_dependencies(${target} attnc_stock)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME attnc LINKER_LANGUAGE CXX)
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/runtime/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endfunction()

attnc_add_runtime(attnc_static STATIC)
# Named outright, so that a project in C alone can link it.
target_link_libraries(attnc_static INTERFACE $<$<LINK_LANGUAGE:C>:stdc++> m pthread dl)
add_library(attnc::attnc ALIAS attnc_static)

attnc_add_runtime(attnc_shared SHARED)
set(exports ${PROJECT_SOURCE_DIR}/runtime/exports.map)
set_target_properties(attnc_shared PROPERTIES SOVERSION 1 LINK_DEPENDS ${exports})
target_link_options(attnc_shared PRIVATE LINKER:--version-script=${exports})
if(NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)  # whose own symbols are in the program
  target_link_options(attnc_shared PRIVATE LINKER:--no-undefined)
endif()
target_link_libraries(attnc_shared PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
