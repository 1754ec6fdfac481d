# The back end for llama.cpp and whisper.cpp. It needs only ggml's headers, since the program that
# loads it has ggml.
set(ggml ${ATTNC_LLAMA_SOURCE}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "${ATTNC_LLAMA_SOURCE} is not a source tree of llama.cpp or whisper.cpp")
endif()
file(STRINGS ${ggml}/src/ggml-backend-impl.h version REGEX "define GGML_BACKEND_API_VERSION")
string(REGEX MATCH "[0-9]+" version "${version}")
file(STRINGS ${ggml}/include/ggml.h compute_flag REGEX GGML_TENSOR_FLAG_COMPUTE)
if(NOT compute_flag)
  message(FATAL_ERROR "The ggml in ${ATTNC_LLAMA_SOURCE} is too old for attnc, which needs that of "
                      "whisper.cpp 1.8.4 or later.")
elseif(NOT version MATCHES "^[23]$")
  message(FATAL_ERROR "The ggml in ${ATTNC_LLAMA_SOURCE} has version ${version} of the back end interface, "
                      "but attnc is written for 2 and 3. `tools/setup ggml` fetches a tree that suits it.")
endif()

add_library(ggml-attnc MODULE backend.cpp node.cpp permissions.cpp runner.cpp threads.cpp)
target_include_directories(ggml-attnc SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
target_link_libraries(ggml-attnc PRIVATE attnc::attnc ${CMAKE_DL_LIBS})
target_link_options(ggml-attnc PRIVATE LINKER:--exclude-libs,ALL)
# A pool of attnc's own may still have threads when ggml closes the library.
target_link_options(ggml-attnc PRIVATE LINKER:-z,nodelete)
install(TARGETS ggml-attnc LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
