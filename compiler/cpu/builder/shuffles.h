// Movements between lanes that Halide cannot write, or gives LLVM in a poor form.
#pragma once

#include <Halide.h>

namespace attnc::compiler::cpu {

/// Rewrites square transposes, and sums and maxima across lanes, and dsl::hadamard, as networks of
/// log2(lanes) levels.
Halide::Internal::Stmt lower_shuffles(const Halide::Internal::Stmt& stmt);

}  // namespace attnc::compiler::cpu
