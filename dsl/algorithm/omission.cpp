#include "dsl/algorithm/omission.h"

namespace attnc::dsl {

Omission::Omission(const Expr& rows, const Expr& keys)
    : most{Func("most"), RDom(0, rows, "r")}, below{Func("below"), RDom(0, keys, "k")} {
  most.total(j) = 0.0f;
  most.total(j) = max(most.total(j), weights(j, most.r) * inverse_budget(most.r));
  rank(j) = most.total(j);

  below.total(n) += select(rank(below.r) < limit(n), rank(below.r), 0.0f);
  cost(n) = below.total(n);
}

}  // namespace attnc::dsl
