// Symbolic differentiation of a score expression.
#pragma once

#include <optional>
#include <vector>

#include "dsl/language/expression.h"

namespace attnc::dsl {

/// A place where the score reads a real param: all the uses of a scalar, or one of an array.
struct Site {
  int param;
  int node;  ///< The first, for a scalar.
};
std::vector<Site> sites_of(const Expression& score);

/// Returns the derivative with respect to `s`, or to what a site reads. It is 0 for `floor`, and
/// for `abs` at 0. At a tie, `min` and `max` take the derivative of their second operand. In the
/// chain rule, 0 times infinity is 0.
Expression differentiate(const Expression& score, std::optional<Site> by = std::nullopt);

}  // namespace attnc::dsl
