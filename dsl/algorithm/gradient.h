// The gradient of attention, for one tile of query rows and keys.
//
// The weights are computed again from the logits and each row's saved log-sum-exp, so here too
// nothing is as large as queries x keys. Indices are as in dsl/algorithm/attention.h, and `d_y` is
// the gradient of the loss with respect to `y`.
#pragma once

#include "dsl/algorithm/attention.h"
#include "dsl/algorithm/dropout.h"

namespace attnc::dsl {

/// The chain rule from a logit to what it depends on. A hidden pair's derivative may be NaN.
Expr chain(const Expr& d_logit, const Expr& derivative);

struct Gradient {
  /// The extents are in whole words of a floating arithmetic.
  struct Extents {
    Arithmetic arithmetic = Arithmetic::f32;
    Expr rows = 1;
    Expr keys = 1;
    Expr value_dim = 1;
  };

  /// A gradient that every tile adds a product to.
  struct Sum {
    Func prior = placeholder("prior", 2);
    Product tile;
    Func result{"sum"};
  };

  explicit Gradient(const Extents& extents, const Dropout& dropout = {},
                    const Elementary& math = {});

  Var i{"i"}, j{"j"}, x{"x"};

  // Inputs.
  Func query = placeholder("query", 2);            ///< (x, i)
  Func key = placeholder("key", 2);                ///< (x, j)
  Func value = placeholder("value", 2);            ///< (x, j)
  Func output = placeholder("output", 2);          ///< (x, i)
  Func d_output = placeholder("d_output", 2);      ///< (x, i)
  Func delta = placeholder("delta", 1);            ///< (i): as RowGradient gives it
  Func logits = placeholder("logits", 2);          ///< (j, i): as Attention gives them
  Func derivative = placeholder("derivative", 2);  ///< (j, i): of a logit by its score
  Func peak = placeholder("peak", 1);    ///< (i): the log-sum-exp is peak - log(share). The two
  Func share = placeholder("share", 1);  ///< keep what one f32 would round away from a large one.

  // Stages.
  Reduction output_dot;       ///< (i)
  Func mean{"mean"};          ///< (i): of dP under the weights
  Func weights{"weights"};    ///< (j, i)
  Func kept_weights;          ///< (j, i)
  Product d_kept;             ///< (j, i)
  Func d_logits{"d_logits"};  ///< (j, i): also the gradient of an additive mask
  Func d_scores{"d_scores"};  ///< (j, i)
  Sum d_query;                ///< (x, i)
  Sum d_key, d_value;         ///< (x, j)
};

/// D's sum over the keys, gathered block by block as the softmax's own sum is. It takes the place
/// of dO . O when the stored output is too coarse.
struct RunningDelta {
  explicit RunningDelta(const Expr& keys);

  Func terms = placeholder("terms", 2);      ///< (j, i): P' dP', which is d_logits for D = 0
  Func rescale = placeholder("rescale", 1);  ///< (i): as Attention gives it
  Func prior = placeholder("prior", 1);      ///< (i)
  Reduction block;                           ///< (i)
  Func result{"running_delta"};              ///< (i)
};

/// How RunningDelta's result over all of a row's keys makes D, and the gradient of its sink.
/// Gradient's `mean` is such a result, for a factor of 1.
struct RowGradient {
  RowGradient(const Epilogue& row, const Expr& total, const Expr& d_lse, const Expr& sink);

  Expr delta, d_sink;
};

/// Gradient's `weights` and `d_logits`, from what the pass for RunningDelta made of the same tile.
struct RestoredTile {
  explicit RestoredTile(const Expr& headroom);

  Func saved_weights = placeholder("saved_weights", 2);  ///< (j, i): as Attention gives them
  Func terms = placeholder("terms", 2);                  ///< (j, i): as RunningDelta takes them
  Func saved_max = placeholder("saved_max", 1);          ///< (i): what those two are relative to
  Func peak = placeholder("peak", 1), share = placeholder("share", 1);  ///< (i): as in Gradient
  Func delta = placeholder("delta", 1);                                 ///< (i)
  Func factor{"factor"};                                                ///< (i)
  Func weights{"weights"}, d_logits{"d_logits"};                        ///< (j, i)
};

}  // namespace attnc::dsl
