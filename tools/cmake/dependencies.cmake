find_package(Threads REQUIRED)

include(${CMAKE_CURRENT_LIST_DIR}/headers.cmake)
attnc_headers(fmt fmt/format.h "FMT_VERSION >= 90000")
target_compile_definitions(attnc_fmt INTERFACE FMT_HEADER_ONLY)
attnc_headers(json nlohmann/json.hpp "NLOHMANN_JSON_VERSION_MAJOR == 3 && NLOHMANN_JSON_VERSION_MINOR >= 11")
attnc_headers(toml toml++/toml.h "TOML_LIB_MAJOR == 3 && TOML_LIB_MINOR >= 3")
attnc_headers(onnxruntime onnxruntime_cxx_api.h "ORT_API_VERSION >= 24"
              PATH_SUFFIXES onnxruntime onnxruntime/core/session WITHOUT "the provider for ONNX Runtime")

set(ATTNC_HAS_CUDA OFF)
if(ATTNC_GENERATOR)
  return()
elseif(CMAKE_CROSSCOMPILING)
  message(FATAL_ERROR "A cross build needs a generator that runs here. Build attnc for this machine "
                      "first, and set ATTNC_GENERATOR to its build/bin/attnc.")
endif()

attnc_headers(cli11 CLI/CLI.hpp "CLI11_VERSION_MAJOR == 2 && CLI11_VERSION_MINOR >= 1")
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
if(NOT ATTNC_HALIDE_DIR)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import halide; print(halide.install_dir(), end='')"
    OUTPUT_VARIABLE ATTNC_HALIDE_DIR
    RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no 'halide' package. Run tools/quickstart, "
                        "or set ATTNC_HALIDE_DIR to an install of Halide 21.")
  endif()
endif()

# Halide's own package files need a newer CMake than Debian has, for helpers that are not used here.
find_library(ATTNC_HALIDE_LIBRARY Halide REQUIRED NO_DEFAULT_PATH NO_CACHE
             PATHS ${ATTNC_HALIDE_DIR}/lib64 ${ATTNC_HALIDE_DIR}/lib)
add_library(attnc_halide SHARED IMPORTED)
set_target_properties(attnc_halide PROPERTIES
  IMPORTED_LOCATION ${ATTNC_HALIDE_LIBRARY}
  INTERFACE_INCLUDE_DIRECTORIES ${ATTNC_HALIDE_DIR}/include
  INTERFACE_COMPILE_DEFINITIONS "HALIDE_ENABLE_RTTI;HALIDE_WITH_EXCEPTIONS")

# Only the CUDA generator needs MLIR. The runtime needs neither that nor the CUDA toolkit.
if(ATTNC_CUDA)
  find_program(ATTNC_LLVM_CONFIG llvm-config-22)
  if(ATTNC_LLVM_CONFIG)
    execute_process(COMMAND ${ATTNC_LLVM_CONFIG} --prefix
                    OUTPUT_VARIABLE llvm_prefix OUTPUT_STRIP_TRAILING_WHITESPACE)
  endif()
  find_package(MLIR 22.1 CONFIG QUIET HINTS ${llvm_prefix})
  if(MLIR_FOUND)
    set(ATTNC_HAS_CUDA ON)
  elseif(NOT ATTNC_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "ATTNC_CUDA is on, but MLIR 22 was not found. Run tools/setup cuda, or set MLIR_DIR.")
  endif()
endif()
