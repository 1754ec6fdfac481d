// The parts of a layer around attention: projections, normalisation, rotation and the output gate.
#pragma once

#include "dsl/algorithm/attention.h"

namespace attnc::dsl {

/// Y = prior + X W^T. The prior is the bias, or the sum over earlier parts of the depth.
struct Projection {
  /// `depth` is in whole words of the arithmetic, and `zero_point` is that of the input's elements.
  Projection(Arithmetic arithmetic, const Expr& depth, int zero_point = 0);

  Var i{"i"}, x{"x"};
  Func input = placeholder("input", 2);                     ///< (d, i)
  Func weight = placeholder("weight", 2);                   ///< (d, x)
  Func prior = placeholder("prior", 2);                     ///< (x, i)
  Func offset = placeholder("offset", 1, Halide::Int(32));  ///< (x): the KeyOffsets of the weights
  Operand inputs, weights;
  Product product;           ///< (x, i)
  Func result{"projected"};  ///< (x, i)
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

/// RMS normalisation: each row over the root of its mean square, times a gain for each component.
struct Normalisation {
  /// The input is zero from `width` to `padded_width`.
  Normalisation(const Expr& width, const Expr& padded_width, const Expr& epsilon);

  Func input = placeholder("input", 2);  ///< (x, row)
  Func gain = placeholder("gain", 1);    ///< (x)
  Reduction squares;                     ///< (row)
  Func factor{"factor"};                 ///< (row)
  Func result{"normalised"};             ///< (x, row)
};

/// One of attention's outputs times the sigmoid of its logit.
Expr gated(const Expr& output, const Expr& logit);
/// (x): the same for each of `outputs`.
Func gated(const Func& outputs, const Func& logits);

}  // namespace attnc::dsl
