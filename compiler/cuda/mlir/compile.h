// Compiles a module that has one kernel in the tile dialect to PTX.
#pragma once

#include <map>
#include <string>

#include "compiler/cuda/common/instruction_set.h"
#include "compiler/cuda/tile/dialect.h"

namespace attnc::tile {

struct Program {
  std::string ptx;
  int threads = 0, shared_bytes = 0;
  /// With `keep_stages`, the IR after each pass, by file extension.
  std::map<std::string, std::string> stages;
};

/// Consumes the module's contents. Throws std::runtime_error with any diagnostic.
Program compile(mlir::ModuleOp module, const compiler::cuda::InstructionSet& instructions,
                bool keep_stages);

/// Makes every family's passes known by name, for tools that run them alone.
void register_passes();

}  // namespace attnc::tile
