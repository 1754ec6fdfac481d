// Attention, written once: how one block of keys joins the result of the blocks before it.
//
// Nothing here is as large as queries x keys, because nothing outlives a block but the partial
// result. Indices are innermost first: `i` is a query row, `j` a key of the block, `d` a
// component of a query or key, and `x` a component of a value.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "dsl/algorithm/arithmetic.h"
#include "dsl/algorithm/dropout.h"
#include "dsl/language/derivative.h"
#include "dsl/language/spec.h"
#include "dsl/scalar/lowering.h"
#include "dsl/scalar/math.h"
#include "dsl/scalar/storage.h"
#include "runtime/abi/steps.h"

namespace attnc::dsl {

/// Attention over some of the keys, not yet normalised. Over no keys it is (kLowest, 0, 0).
struct Partial {
  Func max = placeholder("max", 1);        ///< (i): the largest score
  Func sum = placeholder("sum", 1);        ///< (i): sum over j of exp(score - max)
  Func values = placeholder("values", 2);  ///< (x, i): sum over j of exp(score - max) * value
};

/// The scalars of a block, with the values that leave an option unused.
struct BlockOptions {
  Arithmetic arithmetic = Arithmetic::f32;
  int zero_point = 0;  ///< See dot_of_words.
  Expr dim = 1;        ///< In whole words, like `keys`.
  Expr keys = 1;
  Expr value_dim = 1;
  Expr batch = 0;
  Expr q_offset = 0, q_length = 1, kv_length = 1;  ///< Of the sequence.
  Expr first_key = 0;                              ///< The position of key j = 0.
  Func chosen_keys;  ///< (j): if this is defined, the position of each key.
  std::function<Expr(abi::Step)> argument_of = [](abi::Step) { return 1.0f; };

  /// Weights are divided by 2^headroom, which cancels in the end. With 2^headroom above the number
  /// of keys, the sum of weighted values cannot overflow.
  Expr headroom = 0;

  Expression score, mask;
  bool minus_inf_hides = false;
  std::vector<ParamValue> params;
  Elementary math;
  std::optional<Dropout> dropout;
};

class Attention {
 public:
  explicit Attention(const BlockOptions& options);

  /// The derivative of a logit by what a site of the spec's score reads, and where that is in its
  /// param. Both are at (j, i).
  struct Sensitivity {
    Expr derivative, offset;
  };
  Sensitivity sensitivity(const BlockOptions& options, Site site) const;

  Var i{"i"}, j{"j"}, x{"x"};

  // Inputs.
  Func query = placeholder("query", 2);              ///< (d, i)
  Func key = placeholder("key", 2);                  ///< (d, j)
  Func value = placeholder("value", 2);              ///< (x, j)
  Func key_scale = placeholder("key_scale", 1);      ///< (j): 1 unless the cache is i8
  Func value_scale = placeholder("value_scale", 1);  ///< (j): likewise, or the row's range
  Func key_offset = placeholder("key_offset", 1, Halide::Int(32));  ///< (j): see KeyOffsets
  Func position = placeholder("position", 1, Halide::Int(32));      ///< (i)
  Func head = placeholder("head", 1, Halide::Int(32));              ///< (i)
  Func slope = placeholder("slope", 1);                             ///< (i): of ALiBi
  Func bias = placeholder("bias", 2);                               ///< (j, i): the dense mask
  Func mask_slope{"mask_slope"};                                    ///< (i): 1 unless it is given
  Func band_begin = placeholder("band_begin", 1, Halide::Int(32));  ///< (i): the first key that
  Func band_end = placeholder("band_end", 1, Halide::Int(32));      ///< causality, the window and
                                                                    ///< the length allow; the end
  Partial prior;

  // Stages. A hidden key has the score -infinity, and a visible one never has.
  struct Step {
    abi::Step kind;
    Func before, after;  ///< (j, i)
    Expr derivative;     ///< Of `after` by `before`, at (j, i). Undefined where it is 1.
    bool rises = false;  ///< Whether the derivative is known never to be negative.
  };
  Operand queries, keys;
  Product dot;            ///< (j, i)
  Func scores{"scores"};  ///< (j, i)
  std::vector<Step> steps;
  Func spec_input;                        ///< (j, i): what the spec's score takes as `s`
  Func logits;                            ///< (j, i): the scores after every step
  Reduction block_max;                    ///< (i)
  Func rescale{"rescale"};                ///< (i): takes the prior sums to the new maximum
  Func weights{"weights"};                ///< (j, i)
  Reduction block_sum;                    ///< (i)
  Func kept_weights;                      ///< (j, i): after dropout
  Func scaled_weights{"scaled_weights"};  ///< (j, i)
  Operand rounded_weights;
  Product block_values;  ///< (x, i)
  Partial result{Func("new_max"), Func("new_sum"), Func("new_values")};

 private:
  void define_steps(const BlockOptions& options);
  Point<Expr> point(const BlockOptions& options, const Expr& score) const;
};

/// The result over two disjoint sets of keys.
Partial merge(const Partial& a, const Partial& b);

/// One component of the output: `total * factor`, or 0 if the factor is 0, whatever the total
/// holds. A mean of finite values is no larger than `limit`, the largest value of their type.
/// Rounding could take it past that and on to infinity, so it is held there.
Expr weighted_mean(const Expr& total, const Expr& factor, const Expr& limit);

/// (x, i): `values / sum`, or zeros for a row that saw no key.
Func normalize(const Partial& partial, const Expr& limit);

/// How a row's maximum and sum, and its sink, make its results. A sink of -infinity is none, and so
/// is one that is undefined.
struct Epilogue {
  Epilogue(const Expr& max, const Expr& sum, const Expr& sink, const Expr& headroom);

  Expr peak, total;  ///< The maximum and the sum, with the sink as one more logit.
  Expr factor;       ///< Takes the row's values to its output.
  Expr share;        ///< A logit's weight is exp(logit - peak) times this.
  Expr log_sum_exp;
};

}  // namespace attnc::dsl
