// Score and mask expressions as Halide expressions.
#pragma once

#include <vector>

#include "dsl/language/expression.h"
#include "dsl/scalar/math.h"

namespace attnc::dsl {

/// Where a param's value comes from: `scalar`, or `array` with its indices in Halide's order
/// (the last subscript first).
struct ParamValue {
  Expr scalar;
  Func array;
  std::vector<Expr> shape;  ///< In the order of the subscripts.
};

/// What the names of the language stand for: values, or ranges of them.
template <class T>
struct Point {
  T score, batch, head, query, key;
};

Halide::Type type_of(Kind kind);

/// One node that has operands, `x`, and is not an array element.
Expr lower_operation(const Node& node, const std::vector<Expr>& x);

Expr lower(const Expression& expression, const Point<Expr>& at,
           const std::vector<ParamValue>& params);

}  // namespace attnc::dsl
