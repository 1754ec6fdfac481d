# Builds inside attnc's tree, or by itself against an install.
cmake_minimum_required(VERSION 3.25)
project(attnc_examples LANGUAGES C CXX)
if(NOT TARGET attnc::attnc)
  find_package(attnc REQUIRED)
endif()

attnc_add_library(quickstart_kernels SPEC quickstart.toml)
add_executable(example_quickstart quickstart.c)
target_link_libraries(example_quickstart PRIVATE quickstart_kernels)

attnc_add_library(window_kernels SPEC specs/sliding_window.toml)
add_executable(example_window window.cpp)
target_link_libraries(example_window PRIVATE window_kernels)

add_executable(example_generation generation.cpp)
target_link_libraries(example_generation PRIVATE attnc::attnc)

add_executable(example_serving serving.cpp)
target_link_libraries(example_serving PRIVATE attnc::attnc)

add_executable(example_pretrained pretrained.c)
target_link_libraries(example_pretrained PRIVATE attnc::attnc m)

enable_testing()
foreach(example quickstart window generation serving)
  add_test(NAME example_${example} COMMAND example_${example})
endforeach()
