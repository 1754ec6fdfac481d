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

/// A row's two words, as one of 64 bits. The CPU's runtime computes the same for itself.
Expr stream_of(const Expr& seed, const Expr& sequence, const Expr& head, const Expr& position);

}  // namespace attnc::dsl
