// A mutator that can name values in statements of their own.
#pragma once

#include <Halide.h>

#include <ranges>
#include <string>
#include <utility>
#include <vector>

namespace attnc::compiler {

/// A load refers to its pointer by name only, so Halide's later passes would lift it out of a Let
/// that gives that name. Here every Let becomes a statement, which they leave where it is.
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
