#include "dsl/algorithm/layer.h"

namespace attnc::dsl {

Projection::Projection(Arithmetic arithmetic, const Expr& depth, int zero_point)
    : inputs(projection_operand(arithmetic, input, depth, zero_point)),
      weights(projection_operand(arithmetic, weight, depth)),
      product{{Func("product"), RDom(0, depth / per_word(arithmetic), "d")},
              inputs.along,
              weights.along} {
  const RDom& d = product.r;
  if (zero_point != 0) product.total(x, i) = offset(x);
  product.total(x, i) += dot_of_words(arithmetic, product.left(d, i), product.right(d, x));
  Expr added = Halide::cast<float>(product.total(x, i));
  // The two steps are applied in turn, since their product may underflow.
  if (is_integer(arithmetic))
    added = strictly(Strict::multiply, added, weights.step(x)) * inputs.step(i);
  result(x, i) = prior(x, i) + added;
}

Rotation::Rotation() {
  const Var x("x");
  const Var i("i");
  new_first(x, i) = first(x, i) * cos(x, i) - second(x, i) * sin(x, i);
  new_second(x, i) = second(x, i) * cos(x, i) + first(x, i) * sin(x, i);
}

Normalisation::Normalisation(const Expr& width, const Expr& padded_width, const Expr& epsilon)
    : squares{Func("squares"), RDom(0, padded_width, "c")} {
  const Var x("x");
  const Var i("i");
  squares.total(i) += input(squares.r, i) * input(squares.r, i);
  const Expr mean = squares.total(i) / Halide::cast<float>(width);
  // Halide would otherwise take the instruction that only estimates this.
  factor(i) = Halide::strict_float(1.0f / Halide::sqrt(mean + epsilon));
  result(x, i) = input(x, i) * factor(i) * gain(x);
}

Expr gated(const Expr& output, const Expr& logit) { return output / (1.0f + exp_of(-logit)); }

Func gated(const Func& outputs, const Func& logits) {
  const Var x("x");
  Func result("gated");
  result(x) = gated(Expr(outputs(x)), Expr(logits(x)));
  return result;
}

}  // namespace attnc::dsl
