// The last steps from a block's Halide statement to PTX.
#pragma once

#include <map>
#include <string>

#include "compiler/cuda/common/kernels.h"
#include "compiler/cuda/common/values.h"

namespace attnc::compiler::cuda {

/// A loop of this name has an iteration for each thread of the block.
inline constexpr const char* kThread = "thread";

Expr thread_index();

/// Gives each thread its iteration of every kThread loop, puts the buffers of `shared_offsets` in
/// shared memory, and turns calls of `load` into real loads.
Halide::Internal::Stmt as_device_code(const Halide::Internal::Stmt& body, const Values& values,
                                      const std::map<std::string, int>& shared_offsets);

std::string to_ptx(const Halide::Internal::Stmt& code, const Symbol& symbol, const Values& values);

}  // namespace attnc::compiler::cuda
