find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
endif()
nanobind_add_module(_native ${abi} NOMINSIZE NB_SUPPRESS_WARNINGS
  native/attention.cpp
  native/caches.cpp
  native/layer.cpp
  native/layer_config.cpp
  native/module.cpp
  native/openmp.cpp
  native/reader.cpp
  native/signals.cpp
  native/torch.cpp)
target_link_libraries(_native PRIVATE attnc::attnc attnc_fmt attnc_json ${CMAKE_DL_LIBS})
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION .)
else()
  # An importable package in the build tree, whose sources are links to those here.
  set(package ${PROJECT_BINARY_DIR}/python/attnc)
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  file(MAKE_DIRECTORY ${package})
  file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)
  file(CREATE_LINK ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} ${package}/lib SYMBOLIC)
  file(GLOB sources CONFIGURE_DEPENDS attnc/*.py attnc/*.pyi attnc/_caches attnc/_layers attnc/heads attnc/onnxruntime attnc/torch)
  foreach(source IN LISTS sources)
    cmake_path(GET source FILENAME name)
    file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
  endforeach()
endif()
