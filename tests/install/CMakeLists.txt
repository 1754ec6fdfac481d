# An outside project: two generated libraries and a Halide pipeline of its own, in one program.
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
find_package(attnc REQUIRED)

attnc_add_library(before SPEC before.toml TARGETS host)
attnc_add_library(after SPEC after.toml TARGETS x86-64 avx2 TUNING after.jsonl)

# Halide is found for this program's own pipeline, and attnc is not told of it.
add_executable(own_generator own_generator.cpp)
target_include_directories(own_generator SYSTEM PRIVATE ${OWN_HALIDE}/include)
target_link_libraries(own_generator PRIVATE ${OWN_HALIDE}/lib64/libHalide.so)
add_custom_command(OUTPUT doubled.a doubled.h COMMAND own_generator DEPENDS own_generator)

add_executable(program program.cpp doubled.h)
target_include_directories(program SYSTEM PRIVATE ${CMAKE_BINARY_DIR} ${OWN_HALIDE}/include)
target_link_libraries(program PRIVATE before after ${CMAKE_BINARY_DIR}/doubled.a ${CMAKE_DL_LIBS} pthread)
