// A base for passes that move values out of expressions and into LetStmts.
#pragma once

#include <Halide.h>

#include <ranges>
#include <string>
#include <utility>
#include <vector>

namespace attnc::compiler {

/// Turns every Let into a LetStmt. A Load names its pointer with a string, so Halide's later passes
/// do not see that it depends on a Let, and may lift it out. They leave a LetStmt in place.
class Hoister : public Halide::Internal::IRMutator {
 public:
  using IRMutator::mutate;

  Halide::Internal::Stmt mutate(const Halide::Internal::Stmt& original) override {
    auto outer = std::exchange(preamble_, {});
    Halide::Internal::Stmt stmt = IRMutator::mutate(original);
    for (const auto& [name, value] : std::views::reverse(preamble_)) {
      stmt = Halide::Internal::LetStmt::make(name, value, stmt);
    }
    preamble_ = std::move(outer);
    return stmt;
  }

 protected:
  using IRMutator::visit;

  /// Computes `value` before the current statement. Returns its name.
  std::string hoist(const Halide::Expr& value) {
    return preamble_.emplace_back(Halide::Internal::unique_name('r'), value).first;
  }

  Halide::Expr visit(const Halide::Internal::Let* op) override {
    const Halide::Expr value = mutate(op->value);
    const Halide::Expr named = Halide::Internal::Variable::make(value.type(), hoist(value));
    return mutate(Halide::Internal::substitute(op->name, named, op->body));
  }

 private:
  std::vector<std::pair<std::string, Halide::Expr>> preamble_;
};

}  // namespace attnc::compiler
