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

/// Interleaves one half of each 128 bits of two vectors, which is a single instruction.
Expr zip(const Expr& a, const Expr& b, int half) {
  const int lanes = a.type().lanes();
  const int group = 128 / a.type().bits();
  std::vector<int> sources(lanes);
  for (int x = 0; x < lanes; ++x)
    sources[x] = (x % 2 * lanes) + (x / group * group) + (((half * group) + (x % group)) / 2);
  return Shuffle::make({a, b}, sources);
}

/// In each `width` lanes, takes the even or the odd fours of `a`, and then those of `b`.
Expr deal(const Expr& a, const Expr& b, int width, int odd) {
  const int lanes = a.type().lanes();
  std::vector<int> sources(lanes);
  for (int x = 0; x < lanes; ++x) {
    const int four = (x % (width / 2) / 4 * 2) + odd;
    sources[x] = (x % width < width / 2 ? 0 : lanes) + (x / width * width) + (4 * four) + (x % 4);
  }
  return Shuffle::make({a, b}, sources);
}

class LowerShuffles : public IRMutator {
  using IRMutator::visit;

  // LLVM's own reduction goes lane by lane, and Halide's crosses the whole vector at every level.
  // Here each level folds two vectors into one, exchanging only lanes that differ in one bit.
  Expr visit(const VectorReduce* op) override {
    const int count = op->type.lanes();
    const int lanes = op->value.type().lanes() / count;
    const bool wanted =
        op->type.bits() == 32 && (op->op == VectorReduce::Add || op->op == VectorReduce::Max);
    if (!wanted) return IRMutator::visit(op);
    dsl::Lets lets;
    const Expr all = lets.bind(mutate(op->value));
    // Zeros fill the tree, and LLVM removes the branches that have nothing else.
    std::vector<Expr> vectors(std::bit_ceil<unsigned>(count),
                              Halide::Internal::make_zero(op->type.with_lanes(lanes)));
    for (int v = 0; v < count; ++v) vectors[v] = Shuffle::make_slice(all, v * lanes, 1, lanes);
    const auto fold = [&](const Expr& a, const Expr& b) {
      return lets.bind(op->op == VectorReduce::Add ? a + b : max(a, b));
    };
    // LLVM would turn the first two levels into horizontal additions, which are slower than zips.
    const bool zips = vectors.size() >= 4 && lanes >= 4;
    if (zips) {
      const auto zipped = [&](const Expr& a, const Expr& b) {
        return fold(zip(a, b, 0), zip(a, b, 1));
      };
      for (size_t v = 0; v < vectors.size(); v += 4)
        vectors[v / 4] =
            zipped(zipped(vectors[v], vectors[v + 2]), zipped(vectors[v + 1], vectors[v + 3]));
      vectors.resize(vectors.size() / 4);
    }
    for (int bit = zips ? 4 : 1; bit < lanes; bit *= 2) {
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
        folded.push_back(fold(a, b));
      }
      vectors = folded;
    }
    return lets.around(Shuffle::make_slice(Shuffle::make_concat(vectors), 0, 1, count));
  }

  Expr visit(const Halide::Internal::Call* op) override {
    if (op->name == dsl::kHadamard) return hadamard(op);
    if (op->name == dsl::kZipped) return zipped(op);
    if (op->name == dsl::kUnzipped) return unzipped(op);
    return op->name == dsl::kHalfOf ? half_of(op) : IRMutator::visit(op);
  }

  // As one shuffle, LLVM would move this ahead of a widening, where it has to cross 128 bits.
  Expr zipped(const Halide::Internal::Call* op) {
    dsl::Lets lets;
    const Expr low = lets.bind(mutate(op->args[0]));
    const Expr high = lets.bind(mutate(op->args[1]));
    const Halide::Type half = op->type.with_lanes(op->type.lanes() / 2);
    return lets.around(Shuffle::make_concat(
        {reinterpret(half, zip(low, high, 0)), reinterpret(half, zip(low, high, 1))}));
  }

  // Of each eight lanes, the first four went to the first vector and the rest to the second.
  Expr unzipped(const Halide::Internal::Call* op) {
    const int lanes = op->type.lanes();
    std::vector<int> sources(lanes);
    for (int x = 0; x < lanes; ++x) sources[x] = (x / 4 % 2 * (lanes / 2)) + (x / 8 * 4) + (x % 4);
    return Shuffle::make({mutate(op->args[0])}, sources);
  }

  Expr half_of(const Halide::Internal::Call* op) {
    const auto half = Halide::Internal::as_const_int(op->args[1]);
    if (!half) throw std::logic_error("the half of a word is not a constant");
    const Halide::Type bytes = Halide::UInt(8, 4 * op->type.lanes());
    std::vector<int> sources(bytes.lanes());
    for (int x = 0; x < bytes.lanes(); ++x)
      sources[x] = x % 2 == 1 ? bytes.lanes() + x
                              : (x / 4 * 4) + (2 * static_cast<int>(*half)) + (x % 4 / 2);
    const Expr word = reinterpret(bytes, mutate(op->args[0]));
    return reinterpret(op->type,
                       Shuffle::make({word, Halide::Internal::make_zero(bytes)}, sources));
  }

  // Each level replaces the lanes a and b that differ in one bit by a + b and a - b.
  Expr hadamard(const Halide::Internal::Call* op) {
    const int lanes = op->type.lanes();
    const int64_t group = Halide::Internal::as_const_int(op->args[1]).value_or(1);
    if (lanes % group != 0)
      throw std::logic_error("a rotation needs whole groups of lanes in each vector");
    dsl::Lets lets;
    Expr value = lets.bind(mutate(op->args[0]));
    for (int bit = 1; bit < group; bit *= 2) {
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

  // Transposes `lanes` rows of `width` words. Narrower rows are first joined into whole vectors,
  // whose squares are then transposed side by side.
  Expr visit(const Shuffle* op) override {
    const int lanes = static_cast<int>(op->vectors.size());
    const int width = op->vectors[0].type().lanes();
    if (!op->is_interleave() || op->type.bits() != 32 || width < 4 || lanes % width != 0)
      return IRMutator::visit(op);
    dsl::Lets lets;
    std::vector<Expr> rows(width);
    for (int y = 0; y < width; ++y) {
      std::vector<Expr> pieces;
      for (int piece = y; piece < lanes; piece += width)
        pieces.push_back(mutate(op->vectors[piece]));
      rows[y] = lets.bind(Shuffle::make_concat(pieces));
    }

    // Deals move each 4 x 4 to its place, and two rounds of zips transpose it there. If the zips
    // came first, LLVM would repeat them in narrower vectors.
    for (int bit = 4; bit < width; bit *= 2) {
      const std::vector<Expr> before = rows;
      for (int y = 0; y < width; ++y)
        rows[y] = lets.bind(deal(before[y & ~bit], before[y | bit], width, y / bit % 2));
    }
    for (int round = 0; round < 2; ++round) {
      const std::vector<Expr> before = rows;
      for (int y = 0; y < width; ++y) {
        const int first = (y / 4 * 4) + (y % 4 / 2);
        rows[y] = lets.bind(zip(before[first], before[first + 2], y % 2));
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
