cmake_minimum_required(VERSION 3.25)
project(attnc VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "An ahead-of-time compiler for multi-head attention")

option(ATTNC_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(ATTNC_BUILD_TESTS "Build the tests and microbenchmarks" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_C_STANDARD 99)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# Designated initialisers leave fields to their defaults on purpose.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(ATTNC_VERSION_TEXT="${PROJECT_VERSION}")

include(GNUInstallDirs)
include(tools/cmake/dependencies.cmake)

add_subdirectory(dsl)
add_subdirectory(compiler)
add_subdirectory(runtime)
add_subdirectory(generated)
add_subdirectory(tools)
