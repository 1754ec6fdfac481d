// Lowers score and mask expressions to Halide expressions.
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

/// The values of the language's variables, or intervals of them.
template <class T>
struct Point {
  T score, batch, head, query, key, row, q_length, kv_length;
};

Halide::Type type_of(Kind kind);

/// Lowers one operation, given its lowered operands `x`. The node must not be an array's element.
Expr lower_operation(const Node& node, const std::vector<Expr>& x);

Expr lower(const Expression& expression, const Point<Expr>& at,
           const std::vector<ParamValue>& params);

/// Lowers the place, in its flattened array, of what the `element` at `node` reads.
Expr lower_offset(const Expression& expression, int node, const Point<Expr>& at,
                  const std::vector<ParamValue>& params);

}  // namespace attnc::dsl
