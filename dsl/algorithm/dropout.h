// Dropout on the weights. Each decision is a hash of its row's stream and its key, so the forward
// and the backward pass agree without storing any, in whatever order they go.
#pragma once

#include "dsl/scalar/math.h"
#include "dsl/scalar/storage.h"

namespace attnc::dsl {

struct Dropout {
  /// (j, i): `weights` where the pair is kept, scaled to keep the mean, and 0 elsewhere.
  Func operator()(const Func& weights) const;

  Expr first_key = 0;
  Expr threshold = 0;  ///< A pair is kept if its 31-bit hash is above this.
  Expr factor = 1.0f;
  Func stream = placeholder("stream", 2, Halide::UInt(32));  ///< (word, i): two words a row
};

}  // namespace attnc::dsl
