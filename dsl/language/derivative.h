// Symbolic differentiation of a score expression.
#pragma once

#include "dsl/language/expression.h"

namespace attnc::dsl {

/// The derivative with respect to `s`. It is 0 for `abs` at 0 and for `floor`, and where `min` or
/// `max` has a tie it is that of the second operand. A factor of 0 in the chain rule gives 0, even
/// beside an infinite one.
Expression differentiate(const Expression& score);

}  // namespace attnc::dsl
