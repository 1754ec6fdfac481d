# Defines attnc::static, attnc::shared, attnc_add_library(), and unless cross-built, attnc::command.
# attnc::attnc is the static runtime, or the shared one if attnc_SHARED_LIBS is set first.
include("${CMAKE_CURRENT_LIST_DIR}/attnc-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/attnc_add_library.cmake")

if(NOT TARGET attnc::attnc)
  add_library(attnc::attnc INTERFACE IMPORTED)
  if(attnc_SHARED_LIBS)
    target_link_libraries(attnc::attnc INTERFACE attnc::shared m)
  else()
    target_link_libraries(attnc::attnc INTERFACE attnc::static)
  endif()
endif()
