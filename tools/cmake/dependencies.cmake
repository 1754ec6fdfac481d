find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(CLI11 2 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
# Used as headers alone, like the three above, so that an install needs none of them.
find_path(ATTNC_TOML_INCLUDE_DIR toml++/toml.h REQUIRED)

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
