#include "compiler/cpu/shuffles.h"

#include <vector>

#include "dsl/lowering.h"

namespace attnc::compiler::cpu {
namespace {

using Halide::Expr;
using Halide::Internal::IRMutator;
using Halide::Internal::Shuffle;
using Halide::Internal::VectorReduce;

class LowerShuffles : public IRMutator {
  using IRMutator::visit;

  // LLVM's own reduction goes lane by lane unless all arithmetic is relaxed.
  Expr visit(const VectorReduce* op) override {
    if (op->type.is_vector() || !op->type.is_float()) return IRMutator::visit(op);
    dsl::Lets lets;
    Expr rest = lets.bind(mutate(op->value));
    for (int half = rest.type().lanes() / 2; half > 0; half /= 2) {
      const Expr low = Shuffle::make_slice(rest, 0, 1, half);
      const Expr high = Shuffle::make_slice(rest, half, 1, half);
      rest = lets.bind(op->op == VectorReduce::Add ? low + high : max(low, high));
    }
    return lets.around(rest);
  }

  // Each level swaps the off-diagonal quarters of every block, from 2 x 2 up to the whole square.
  Expr visit(const Shuffle* op) override {
    const int lanes = static_cast<int>(op->vectors.size());
    if (!op->is_interleave() || op->vectors[0].type().lanes() != lanes) return IRMutator::visit(op);
    dsl::Lets lets;
    std::vector<Expr> rows;
    for (const Expr& row : op->vectors) rows.push_back(lets.bind(mutate(row)));
    for (int bit = 1; bit < lanes; bit *= 2) {
      std::vector<int> upper(lanes);
      std::vector<int> lower(lanes);
      for (int x = 0; x < lanes; ++x) {
        upper[x] = (x & bit) == 0 ? x : lanes + x - bit;
        lower[x] = upper[x] + bit;
      }
      for (int y = 0; y < lanes; ++y) {
        if ((y & bit) != 0) continue;
        const std::vector<Expr> pair = {rows[y], rows[y + bit]};
        rows[y] = lets.bind(Shuffle::make(pair, upper));
        rows[y + bit] = lets.bind(Shuffle::make(pair, lower));
      }
    }
    return lets.around(Shuffle::make_concat(rows));
  }
};

}  // namespace

Halide::Internal::Stmt lower_shuffles(const Halide::Internal::Stmt& stmt) {
  return LowerShuffles().mutate(stmt);
}

}  // namespace attnc::compiler::cpu
