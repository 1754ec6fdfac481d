// Symbolic differentiation of a score expression.
#pragma once

#include "dsl/language/expression.h"

namespace attnc::dsl {

/// Returns the derivative with respect to `s`. It is 0 for `floor`, and for `abs` at 0. At a tie,
/// `min` and `max` take the derivative of their second operand. In the chain rule, 0 times infinity
/// is 0.
Expression differentiate(const Expression& score);

}  // namespace attnc::dsl
