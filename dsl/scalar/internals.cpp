#include "dsl/scalar/internals.h"

#include <array>
#include <ranges>

namespace attnc::dsl {

namespace ir = Halide::Internal;

Expr always() { return ir::const_true(); }
Expr never() { return ir::const_false(); }
bool is_always(const Expr& condition) { return ir::is_const_one(condition); }
Expr constant(Halide::Type type, double value) { return ir::make_const(type, value); }
std::optional<int> exponent_of(const Expr& x) { return ir::is_const_power_of_two_integer(x); }
std::string unique_name(const std::string& prefix) { return ir::unique_name(prefix); }

Expr opaque_call(Halide::Type type, const std::string& name, const std::vector<Expr>& arguments) {
  return ir::Call::make(type, name, arguments, ir::Call::PureExtern);
}

Expr strictly(Strict operation, const Expr& a, const Expr& b) {
  using ir::Call;
  constexpr std::array kIntrinsics = {Call::strict_add, Call::strict_sub, Call::strict_mul,
                                      Call::strict_div, Call::strict_min, Call::strict_max};
  return Call::make(a.type(), kIntrinsics.at(static_cast<size_t>(operation)), {a, b},
                    Call::PureIntrinsic);
}

Expr Lets::bind(const Expr& value) {
  if (ir::is_const(value)) return value;
  const auto& [name, bound] = bindings_.emplace_back(ir::unique_name('v'), value);
  return ir::Variable::make(bound.type(), name);
}

Expr Lets::around(Expr body) const {
  for (const auto& [name, value] : std::views::reverse(bindings_)) {
    if (ir::expr_uses_var(body, name)) {
      body = ir::Let::make(name, value, body);
    }
  }
  return body;
}

}  // namespace attnc::dsl
