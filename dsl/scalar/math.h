// Elementary functions in f32 that vectorise and keep NaN and infinity.
//
// Halide's own arithmetic may assume that neither occurs, and its tanh calls libm lane by lane.
// Whatever must see such a value is therefore wrapped in strict_float, while multiply-adds are
// left outside it so that they fuse.
#pragma once

#include <Halide.h>

#include <functional>
#include <limits>

#include "dsl/scalar/internals.h"

namespace attnc::dsl {

using Halide::Func;
using Halide::RDom;
using Halide::Var;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLowest = std::numeric_limits<float>::lowest();

inline constexpr int kExactDegree = 5;

/// Computes `exp(x - peak) / 2^headroom` for `x <= peak`. The result is exactly 0 where it would be
/// denormal, and exactly `2^-headroom` at `x == peak`. The relative error near the peak is 2e-7, or
/// with a polynomial of degree 4, 3 or 2, it is 3e-6, 1e-4 or 2e-3.
Expr exp_below(const Expr& x, const Expr& peak, const Expr& headroom = 0,
               int degree = kExactDegree);

/// These are `max(x, floor)` and `min(x, ceiling)`, but they give NaN if `x` is NaN.
Expr at_least(const Expr& x, const Expr& floor);
Expr at_most(const Expr& x, const Expr& ceiling);

Expr exp_of(const Expr& x);
Expr exp2_of(const Expr& x);
Expr log_of(const Expr& x);
Expr log2_of(const Expr& x);  ///< It is exact for a power of two.
Expr tanh_of(const Expr& x);
Expr sigmoid_of(const Expr& x);
Expr pow_of(const Expr& x, const Expr& y);

/// The error of these is under 3e-7, however large `x` is.
Expr sin_of(const Expr& x);
Expr cos_of(const Expr& x);

/// The functions of attention's own steps. A target may have cheaper ones.
struct Elementary {
  std::function<Expr(const Expr&, const Expr&, const Expr&, int)> exp_below = dsl::exp_below;
  std::function<Expr(const Expr&, const Expr&)> tanh_of_ratio =
      [](const Expr& x, const Expr& unit) { return tanh_of(Halide::strict_float(x / unit)); };
};

}  // namespace attnc::dsl
