# attnc_add_library(<target> SPEC <file> [TARGETS <name>...] [TUNING <file>])
#
# Makes a static library of the spec's kernels. Linking to <target> brings the runtime too, and
# puts <spec's name>.h on the include path. It is generated again when the spec, the tuning file or
# the generator changes. A cross build runs ATTNC_GENERATOR, by default the attnc on the PATH.
function(attnc_add_library target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SPEC;TUNING" "TARGETS")
  if(NOT arg_SPEC OR arg_UNPARSED_ARGUMENTS OR arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "usage: attnc_add_library(<target> SPEC <file> [TARGETS <name>...] [TUNING <file>])")
  endif()

  if(CMAKE_CROSSCOMPILING OR NOT TARGET attnc::command)
    find_program(ATTNC_GENERATOR attnc REQUIRED NO_CMAKE_FIND_ROOT_PATH NO_CMAKE_PATH)
    set(generator "${ATTNC_GENERATOR}")
  else()
    set(generator "$<TARGET_FILE:attnc::command>")
  endif()
  if(NOT arg_TARGETS AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    set(arg_TARGETS arm64)
  endif()

  get_filename_component(spec "${arg_SPEC}" ABSOLUTE)
  set(inputs "${spec}")
  set(flags "")
  foreach(each IN LISTS arg_TARGETS)
    list(APPEND flags --target "${each}")
  endforeach()
  if(arg_TUNING)
    get_filename_component(tuning "${arg_TUNING}" ABSOLUTE)
    list(APPEND inputs "${tuning}")
    list(APPEND flags --tuning "${tuning}")
  endif()

  # The files are named after the spec, so CMake must read its name, and read it again if it changes.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${spec}")
  file(READ "${spec}" text)
  set(name "${target}")
  if("\n${text}" MATCHES "\n[^\n#A-Za-z0-9_]*name[\"']?[ \t]*=[ \t]*[\"']+([A-Za-z0-9_]+)")
    set(name "${CMAKE_MATCH_1}")
  endif()

  set(directory "${CMAKE_CURRENT_BINARY_DIR}/${target}.attnc")
  set(archive "${directory}/lib${name}.a")
  file(MAKE_DIRECTORY "${directory}")
  add_custom_command(
    OUTPUT "${archive}" "${directory}/${name}.h"
    COMMAND ${ATTNC_WITH_CACHE} "${generator}" generate "${spec}" -o "${directory}" ${flags}
    DEPENDS "${generator}" ${inputs}
    COMMENT "Generating attention kernels from ${arg_SPEC}"
    VERBATIM)
  add_custom_target(${target}_generate DEPENDS "${archive}")

  add_library(${target} STATIC IMPORTED GLOBAL)
  add_dependencies(${target} ${target}_generate)
  set_target_properties(${target} PROPERTIES
    IMPORTED_LOCATION "${archive}"
    INTERFACE_INCLUDE_DIRECTORIES "${directory}"
    INTERFACE_LINK_LIBRARIES attnc::attnc)
endfunction()
