#include "compiler/cpu/builder/shuffles.h"

#include <bit>
#include <stdexcept>
#include <vector>

#include "dsl/scalar/lanes.h"
#include "dsl/scalar/lowering.h"

namespace attnc::compiler::cpu {
namespace {

using Halide::Expr;
using Halide::Internal::IRMutator;
using Halide::Internal::Shuffle;
using Halide::Internal::VectorReduce;

class LowerShuffles : public IRMutator {
  using IRMutator::visit;

  // LLVM's own reduction goes lane by lane, and Halide's crosses the whole vector at every level.
  // Here each level folds two vectors into one, exchanging only lanes that differ in one bit.
  Expr visit(const VectorReduce* op) override {
    const int count = op->type.lanes();
    const int lanes = op->value.type().lanes() / count;
    const bool wanted = op->type.is_float() || (op->type.is_uint() && op->op == VectorReduce::Max);
    if (!wanted || !std::has_single_bit(static_cast<unsigned>(count))) return IRMutator::visit(op);
    dsl::Lets lets;
    const Expr all = lets.bind(mutate(op->value));
    std::vector<Expr> vectors(count);
    for (int v = 0; v < count; ++v) vectors[v] = Shuffle::make_slice(all, v * lanes, 1, lanes);
    for (int bit = 1; bit < lanes; bit *= 2) {
      if (vectors.size() == 1) vectors.push_back(vectors.front());
      std::vector<Expr> folded;
      for (size_t v = 0; v < vectors.size(); v += 2) {
        std::vector<int> own(lanes);
        std::vector<int> neighbour(lanes);
        for (int x = 0; x < lanes; ++x) {
          own[x] = (x & bit) == 0 ? x : lanes + x;
          neighbour[x] = own[x] ^ bit;
        }
        const Expr a = Shuffle::make({vectors[v], vectors[v + 1]}, own);
        const Expr b = Shuffle::make({vectors[v], vectors[v + 1]}, neighbour);
        folded.push_back(lets.bind(op->op == VectorReduce::Add ? a + b : max(a, b)));
      }
      vectors = folded;
    }
    return lets.around(Shuffle::make_slice(Shuffle::make_concat(vectors), 0, 1, count));
  }

  // Each level replaces the lanes a and b that differ in one bit by a + b and a - b.
  Expr visit(const Halide::Internal::Call* op) override {
    if (op->name != dsl::kHadamard) return IRMutator::visit(op);
    const int lanes = op->type.lanes();
    if (lanes % dsl::kRotatedLanes != 0)
      throw std::logic_error("a rotation needs whole groups of lanes in each vector");
    dsl::Lets lets;
    Expr value = lets.bind(mutate(op->args[0]));
    for (int bit = 1; bit < dsl::kRotatedLanes; bit *= 2) {
      std::vector<int> partners(lanes);
      std::vector<Expr> signs(lanes);
      for (int x = 0; x < lanes; ++x) {
        partners[x] = x ^ bit;
        signs[x] = (x & bit) == 0 ? 1.0f : -1.0f;
      }
      value = lets.bind((Shuffle::make_concat(signs) * value) + Shuffle::make({value}, partners));
    }
    return lets.around(value);
  }

  // Each level swaps the off-diagonal quarters of every block, from 2 x 2 up to the whole square.
  Expr visit(const Shuffle* op) override {
    const int lanes = static_cast<int>(op->vectors.size());
    if (!op->is_interleave() || op->vectors[0].type().lanes() != lanes) return IRMutator::visit(op);
    dsl::Lets lets;
    std::vector<Expr> rows = op->vectors;
    for (Expr& row : rows) row = lets.bind(mutate(row));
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
