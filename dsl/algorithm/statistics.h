// What a block of keys adds to each row's statistics. Indices are as in dsl/algorithm/attention.h.
#pragma once

#include "dsl/algorithm/attention.h"

namespace attnc::dsl {

struct Statistics {
  Statistics(const Expr& keys, const Expr& first_key);

  /// A mean over a row's softmax weights, gathered block by block.
  struct Mean {
    Func prior = placeholder("prior", 1);  ///< (i)
    Reduction block;                       ///< (i)
    Func result{"mean"};                   ///< (i)
  };

  Var i{"i"}, j{"j"};
  Func weights = placeholder("weights", 2);                     ///< (j, i): not yet normalised
  Func total = placeholder("total", 1);                         ///< (i): over all of the row's keys
  Func position = placeholder("position", 1, Halide::Int(32));  ///< (i)

  Mean entropy;   ///< Of -log p.
  Mean distance;  ///< Of |q - k|.
};

}  // namespace attnc::dsl
