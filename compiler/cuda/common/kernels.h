// The CUDA kernels. runtime/abi/cuda.h says what each takes.
#pragma once

#include <map>
#include <string>

#include "compiler/cuda/common/instruction_set.h"
#include "compiler/schedule/cuda.h"
#include "dsl/language/spec.h"

namespace attnc::compiler::cuda {

/// Names a kernel, and says which instructions it may use.
struct Symbol {
  std::string name;
  InstructionSet instructions;
};

/// A kernel's PTX, and what the runtime needs to launch it.
struct Compiled {
  std::string ptx;
  int threads = 0, shared_bytes = 0;
  int rows = 0, columns = 0;
  std::map<std::string, std::string> stages;  ///< The IR after each pass, by file extension.
};

// Halide's PTX back end compiles these.
Compiled plain_attention(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head);
Compiled plain_gradient(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                        Pass pass);
Compiled resolve(const Symbol& symbol);
Compiled scan_mask(const Symbol& symbol);
Compiled merge(const Symbol& symbol);
Compiled merge_results(const Symbol& symbol);
Compiled d_sinks(const Symbol& symbol);
Compiled write_sums(const Symbol& symbol);
Compiled find_spoilt(const Symbol& symbol);
Compiled project(const Symbol& symbol);
Compiled append(const Symbol& symbol);
Compiled place(const Symbol& symbol);
Compiled gate(const Symbol& symbol);

// MLIR compiles these. Printing their IR takes time, so that is done only with `keep_stages`.
Compiled tile_attention(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                        dsl::DType type, const TileSchedule& schedule, bool keep_stages);
Compiled tile_attention(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                        dsl::DType type, const GroupSchedule& schedule, bool keep_stages);
Compiled tile_dropout(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                      dsl::DType type, bool keep_stages);
Compiled tile_gradient(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                       dsl::DType type, Pass pass, bool keep_stages);
Compiled tile_projection(const Symbol& symbol, dsl::DType type, const ProductSchedule& schedule,
                         bool keep_stages);

}  // namespace attnc::compiler::cuda
