// Movements between lanes that Halide cannot write, or gives LLVM in a poor form.
#pragma once

#include <Halide.h>

namespace attnc::compiler::cpu {

/// Rewrites three things as networks of log2(lanes) levels: a transpose, a sum or maximum across
/// lanes, and dsl::hadamard. Also defines the other shuffles of dsl/scalar/lanes.h.
Halide::Internal::Stmt lower_shuffles(const Halide::Internal::Stmt& stmt);

}  // namespace attnc::compiler::cpu
