// Operations that Halide's front end cannot write, as calls that the CPU's builder lowers.
#pragma once

#include "dsl/scalar/internals.h"
#include "runtime/abi/arithmetic.h"

namespace attnc::dsl {

inline constexpr const char* kPackedDot = "attnc_packed_dot";
inline constexpr const char* kHadamard = "attnc_hadamard";
inline constexpr const char* kZipped = "attnc_zipped";
inline constexpr const char* kUnzipped = "attnc_unzipped";
inline constexpr const char* kHalfOf = "attnc_half_of";

/// The dot product of the narrow elements in two 32-bit words.
inline Expr packed_dot(abi::Arithmetic arithmetic, const Expr& left, const Expr& right) {
  return opaque_call(is_integer(arithmetic) ? Halide::Int(32) : Halide::Float(32), kPackedDot,
                     {left, right, static_cast<int>(arithmetic)});
}

/// The Hadamard transform of `value` over each `group` of the innermost index, which must be
/// vectorised by a multiple of that.
inline Expr hadamard(const Expr& value, int group) {
  return opaque_call(value.type(), kHadamard, {value, group});
}

/// The word of two halfwords, in the order of lanes that is cheapest to make. The innermost index
/// must be vectorised by two whole vectors.
inline Expr zipped(const Expr& low, const Expr& high) {
  return opaque_call(Halide::UInt(32), kZipped, {low, high});
}

/// Puts the lanes of what was computed from zipped words back in order.
inline Expr unzipped(const Expr& value) { return opaque_call(value.type(), kUnzipped, {value}); }

/// The word of the first or the second two bytes of `word`, each extended to 16 bits with zeros.
/// The loop over `half` must be unrolled.
inline Expr half_of(const Expr& word, const Expr& half) {
  return opaque_call(word.type(), kHalfOf, {word, half});
}

}  // namespace attnc::dsl
