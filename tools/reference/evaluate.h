// An interpreter of score and mask expressions, which shares nothing with their lowering.
#pragma once

#include <cstdint>

#include "dsl/language/spec.h"

namespace attnc::reference {

struct Position {
  double score;
  int64_t batch, head, query, key;
};

/// `params` is the spec's params struct, or null for its defaults. A condition gives 0 or 1.
double evaluate(const dsl::Expression& expression, const dsl::Spec& spec, const void* params,
                const Position& at);

struct Dual {
  double value, slope;  ///< The slope is the derivative with respect to `s`.
};

Dual evaluate_dual(const dsl::Expression& expression, const dsl::Spec& spec, const void* params,
                   const Position& at);

}  // namespace attnc::reference
