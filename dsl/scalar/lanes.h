// Two operations that Halide's front end cannot write, as calls that the CPU's builder lowers.
#pragma once

#include "dsl/scalar/internals.h"
#include "runtime/abi/arithmetic.h"

namespace attnc::dsl {

inline constexpr const char* kPackedDot = "attnc_packed_dot";
inline constexpr const char* kHadamard = "attnc_hadamard";

/// The size of the Hadamard transform.
inline constexpr int kRotatedLanes = 16;

/// The dot product of the narrow elements in two 32-bit words.
inline Expr packed_dot(abi::Arithmetic arithmetic, const Expr& left, const Expr& right) {
  return opaque_call(is_integer(arithmetic) ? Halide::Int(32) : Halide::Float(32), kPackedDot,
                     {left, right, static_cast<int>(arithmetic)});
}

/// The Hadamard transform of `value` over each kRotatedLanes of the innermost index, which must be
/// vectorised by a multiple of that.
inline Expr hadamard(const Expr& value) { return opaque_call(value.type(), kHadamard, {value}); }

}  // namespace attnc::dsl
