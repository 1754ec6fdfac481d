// Two movements between lanes that LLVM handles poorly in the form Halide gives them.
#pragma once

#include <Halide.h>

namespace attnc::compiler::cpu {

/// Rewrites square transposes, and reductions of reals across lanes, as trees of log2(lanes)
/// levels.
Halide::Internal::Stmt lower_shuffles(const Halide::Internal::Stmt& stmt);

}  // namespace attnc::compiler::cpu
