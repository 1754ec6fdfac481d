# A package that works wherever it is moved, and whose users need not find Halide.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/attnc)
set_target_properties(attnc_static PROPERTIES EXPORT_NAME static)
set_target_properties(attnc_shared PROPERTIES EXPORT_NAME shared)

if(SKBUILD)
  # A wheel depends on Halide's, and cannot hold the links of a versioned library.
  set_target_properties(attnc_cli PROPERTIES INSTALL_RPATH "$ORIGIN/../../halide/lib64")
  set_property(TARGET attnc_shared PROPERTY SOVERSION)
elseif(TARGET attnc_cli)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(attnc_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}/attnc")
  file(GLOB halide_files ${ATTNC_HALIDE_LIBRARY}* ${ATTNC_HALIDE_DIR}/share/doc/Halide/LICENSE.txt)
  install(FILES ${halide_files} DESTINATION ${CMAKE_INSTALL_LIBDIR}/attnc)
endif()

# MLIR is a system package, but not one that the loader looks in.
if(ATTNC_HAS_CUDA)
  set_property(TARGET attnc_cli APPEND PROPERTY INSTALL_RPATH ${LLVM_LIBRARY_DIR})
endif()

if(TARGET attnc_cli)
  set_target_properties(attnc_cli PROPERTIES EXPORT_NAME command)
  install(TARGETS attnc_cli EXPORT attnc)
endif()
install(TARGETS attnc_static attnc_shared EXPORT attnc)
install(DIRECTORY runtime/include/ TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT attnc NAMESPACE attnc:: FILE attnc-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(attnc-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES tools/cmake/attnc-config.cmake tools/cmake/attnc_add_library.cmake
              ${PROJECT_BINARY_DIR}/attnc-config-version.cmake
        DESTINATION ${package_dir})

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(tools/cmake/attnc.pc.in attnc.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/attnc.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
