// Conversions between the types that tensors are stored in and the f32 that sums are kept in.
#pragma once

#include "dsl/language/spec.h"
#include "dsl/scalar/math.h"

namespace attnc::dsl {

Halide::Type storage_type(DType type);

/// Converts to f32 exactly. A boolean becomes the equivalent additive mask: 0 or -infinity.
Expr widen(const Expr& stored, DType type);

/// Rounds to the nearest, ties to even. Floating types keep NaN.
Expr narrow(const Expr& value, DType type);

/// The scale that maps each row of `values(x, row)` onto [-127, 127].
struct RowScale {
  RowScale(const Func& values, const Expr& width);

  RDom x;
  Func peak;   ///< (row): the bits of the largest magnitude. As integers, they put NaN above all.
  Func scale;  ///< (row)
};

/// An input of a pipeline, for which a back end substitutes real memory.
Func placeholder(const std::string& name, int dimensions, Halide::Type type = Halide::Float(32));

}  // namespace attnc::dsl
