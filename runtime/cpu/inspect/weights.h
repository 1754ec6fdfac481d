// The softmax weights of chosen heads and rows.
#pragma once

#include "runtime/call/problem.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

/// Checks the problem's contents and `wanted`, and writes the weights. It allocates its own
/// scratch.
void attention_weights(const Backend& backend, const Problem& problem,
                       const attnc_weights_args& wanted);

}  // namespace attnc::runtime
