// The CUDA kernels. runtime/abi/cuda.h says what each takes.
#pragma once

#include <map>
#include <string>

#include "compiler/schedule/cuda.h"
#include "dsl/language/spec.h"

namespace attnc::compiler::cuda {

/// PTX for sm_80, which every later GPU also runs, and how to launch it.
struct Compiled {
  std::string ptx;
  int threads = 0, shared_bytes = 0;
  int rows = 0, columns = 0;
  std::map<std::string, std::string> stages;  ///< The IR on the way, by file extension.
};

// Through Halide.
Compiled plain_attention(const std::string& name, const dsl::Spec& spec, dsl::HeadShape head);
Compiled resolve(const std::string& name);
Compiled merge(const std::string& name);
Compiled project(const std::string& name);

// Through MLIR. Printing the stages takes time, so they are kept only on request.
Compiled tile_attention(const std::string& name, const dsl::Spec& spec, dsl::HeadShape head,
                        dsl::DType type, const TileSchedule& schedule, bool keep_stages);

}  // namespace attnc::compiler::cuda
