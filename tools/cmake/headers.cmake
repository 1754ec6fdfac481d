# The libraries that attnc uses as headers alone, so that an install needs none of them and they
# serve any target.

function(attnc_has_version result folder)
  set(probe ${PROJECT_BINARY_DIR}/CMakeFiles/probe.cpp)
  file(WRITE ${probe} "#include <${header}>\n#if !(${version})\n#error\n#endif\n")
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -E -I ${folder} ${probe}
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Makes the target attnc_<name> from the system's headers, if they meet the condition `version`.
# Under pip, those of a package are the fallback. WITHOUT names what a build may leave out instead.
function(attnc_headers name header version)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" WITHOUT PATH_SUFFIXES)
  string(TOUPPER ATTNC_${name}_INCLUDE_DIR folder)
  find_path(${folder} ${header} PATH_SUFFIXES ${arg_PATH_SUFFIXES} VALIDATOR attnc_has_version
            NO_CMAKE_FIND_ROOT_PATH)
  if(NOT ${folder} AND SKBUILD)
    execute_process(
      COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/packaged_headers.py ${name} ${PROJECT_BINARY_DIR}/packages
      OUTPUT_VARIABLE ${folder} OUTPUT_STRIP_TRAILING_WHITESPACE)
  endif()
  if(NOT ${folder} AND arg_WITHOUT)
    message(STATUS "Leaving out ${arg_WITHOUT}: it needs <${header}>, with ${version}. "
                   "Run tools/setup ${name}, or set ${folder}.")
    return()
  elseif(NOT ${folder})
    message(FATAL_ERROR "attnc needs <${header}>, with ${version}. Run tools/setup build, or set ${folder}.")
  endif()
  message(STATUS "Found ${header} in ${${folder}}")
  add_library(attnc_${name} INTERFACE)
  target_include_directories(attnc_${name} SYSTEM INTERFACE ${${folder}})
endfunction()
