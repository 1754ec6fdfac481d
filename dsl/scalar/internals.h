// The few things that the algorithms need and Halide's public interface lacks.
//
// Halide's internal names change between releases. Only this file's source and the passes that
// rewrite Halide's IR use them, so an upgrade has few places to look at.
#pragma once

#include <Halide.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

static_assert(HALIDE_VERSION_MAJOR == 21 && HALIDE_VERSION_MINOR == 0,
              "attnc rewrites the IR of Halide 21.0; run tools/setup build to install it");

namespace attnc::dsl {

using Halide::Expr;

/// The constant conditions true and false.
Expr always();
Expr never();

/// Whether `condition` is the constant true.
bool is_always(const Expr& condition);

Expr constant(Halide::Type type, double value);

/// Returns n if `x` is the constant integer 2^n.
std::optional<int> exponent_of(const Expr& x);

/// Returns a name that starts with `prefix`, and that nothing else in this process has.
std::string unique_name(const std::string& prefix);

/// A call that Halide vectorises like any other operation, and leaves for a later pass to define.
Expr opaque_call(Halide::Type type, const std::string& name, const std::vector<Expr>& arguments);

enum class Strict : uint8_t { add, subtract, multiply, divide, min, max };

/// Makes one operation follow IEEE 754 exactly. `Halide::strict_float` would do the same to its
/// operands, and so stop their multiply-adds from fusing.
Expr strictly(Strict operation, const Expr& a, const Expr& b);

/// Names intermediate values, so that an operand that is used twice is not copied twice.
class Lets {
 public:
  /// Returns a variable that stands for `value`.
  Expr bind(const Expr& value);
  /// Wraps `body` in the definitions of the variables that it uses.
  Expr around(Expr body) const;

 private:
  std::vector<std::pair<std::string, Expr>> bindings_;
};

}  // namespace attnc::dsl
