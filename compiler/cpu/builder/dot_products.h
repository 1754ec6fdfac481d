// The pass that turns dot products of words into the form that Halide selects instructions by.
#pragma once

#include <Halide.h>

#include "compiler/base/target.h"

namespace attnc::compiler::cpu {

/// Rewrites each dsl::packed_dot as a reduction over neighbouring narrow lanes. With the sum that
/// it is added to, that becomes one vdpbf16ps, vpdpwssd or vpdpbusd where the target has them.
Halide::Internal::Stmt lower_dot_products(const Halide::Internal::Stmt& stmt,
                                          const CpuTarget& target);

}  // namespace attnc::compiler::cpu
