#include "dsl/algorithm/layer.h"

namespace attnc::dsl {

Projection::Projection(Arithmetic arithmetic, const Expr& depth)
    : product{{Func("product"), RDom(0, depth / per_word(arithmetic), "d")},
              Operand(arithmetic, input).along,
              Operand(arithmetic, weight).along} {
  const RDom& d = product.r;
  product.total(x, i) += dot_of_words(arithmetic, product.left(d, i), product.right(d, x));
  result(x, i) = prior(x, i) + product.total(x, i);
}

Rotation::Rotation() {
  const Var x("x");
  const Var i("i");
  new_first(x, i) = first(x, i) * cos(x, i) - second(x, i) * sin(x, i);
  new_second(x, i) = second(x, i) * cos(x, i) + first(x, i) * sin(x, i);
}

}  // namespace attnc::dsl
