// The parts of a layer around attention: the projection product and rotary embedding.
#pragma once

#include "dsl/algorithm/attention.h"

namespace attnc::dsl {

/// Y = prior + X W^T. The prior is the bias, or the sum over earlier parts of the depth.
struct Projection {
  /// The arithmetic is a floating one, and `depth` is in whole words of it.
  Projection(Arithmetic arithmetic, const Expr& depth);

  Var i{"i"}, x{"x"};
  Func input = placeholder("input", 2);    ///< (d, i)
  Func weight = placeholder("weight", 2);  ///< (d, x)
  Func prior = placeholder("prior", 2);    ///< (x, i)
  Product product;                         ///< (x, i)
  Func result{"projected"};                ///< (x, i)
};

/// Turns each pair (first, second) through an angle. Every Func is indexed (pair, row).
struct Rotation {
  Rotation();

  Func first = placeholder("first", 2);
  Func second = placeholder("second", 2);
  Func cos = placeholder("cos", 2);
  Func sin = placeholder("sin", 2);
  Func new_first{"new_first"}, new_second{"new_second"};
};

}  // namespace attnc::dsl
