#include "dsl/algorithm/statistics.h"

namespace attnc::dsl {

Statistics::Statistics(const Expr& keys, const Expr& first_key) {
  using Halide::strict_float;
  const RDom k(0, keys, "k");
  Func p("p");
  p(j, i) = strict_float(select(total(i) == 0.0f, 0.0f, weights(j, i) / total(i)));

  const auto define = [&](Mean& mean, const Expr& of) {
    mean.block = {Func("block_mean"), k};
    mean.block.total(i) += strict_float(select(p(k, i) == 0.0f, 0.0f, p(k, i) * of));
    mean.result(i) = mean.prior(i) + mean.block.total(i);
  };
  define(entropy, strict_float(0.0f - log_of(p(k, i))));
  define(distance, Halide::cast<float>(abs(position(i) - (first_key + k))));
}

}  // namespace attnc::dsl
