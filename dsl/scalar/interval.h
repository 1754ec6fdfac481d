// Interval analysis of a mask: is a whole tile of (query, key) pairs hidden, or wholly visible?
//
// Halide's own bounds inference assumes that integers do not wrap and that reals are not NaN.
// A wrong answer here would drop visible keys, so this analysis assumes neither.
#pragma once

#include <vector>

#include "dsl/language/expression.h"
#include "dsl/scalar/lowering.h"

namespace attnc::dsl {

/// Both ends are included. For a condition, `low` says whether it always holds, and `high` whether
/// it ever may.
struct Interval {
  Expr low, high;
  Expr bounded = always();  ///< False if a real may be NaN or infinite.
};

/// The minimum and maximum of a part of an array, which a schedule may vectorise.
struct Extremum {
  Func value;  ///< A Func with no dimensions, and one update that runs over `over`.
  RDom over;
};

struct MaskBounds {
  Expr always_visible, perhaps_visible;
  std::vector<Extremum> extrema;
};

/// Whether the parts of arrays that a mask reads are scanned for their extrema.
enum class Arrays : uint8_t { scanned, unknown };

/// `box.score` is ignored: nothing is known of the scores before they are computed.
MaskBounds bound_mask(const Expression& mask, const Point<Interval>& box,
                      const std::vector<ParamValue>& params, Arrays arrays = Arrays::scanned);

}  // namespace attnc::dsl
