#include "dsl/language/derivative.h"

#include <algorithm>
#include <numbers>
#include <utility>

namespace attnc::dsl {
namespace {

/// Appends each node's derivative to the tree, in the order of the nodes.
class Differentiator {
 public:
  Differentiator(Expression score, std::optional<Site> by) : tree_(std::move(score)), by_(by) {}

  Expression run() && {
    for (int y = 0; y < zero_; ++y) derivatives_.push_back(derivative_of(y));
    const Node root = tree_[derivatives_.back()];
    tree_.push_back(root);
    return std::move(tree_);
  }

 private:
  bool is_variable(int y) const {
    if (!by_) return tree_[y].op == Op::score;
    return y == by_->node || (tree_[y].op == Op::param && tree_[y].param == by_->param);
  }

  int derivative_of(int y) {
    using enum Op;
    const Node node = tree_[y];
    if (is_variable(y)) return one_;
    const auto is_constant = [&](int operand) { return derivatives_[operand] == zero_; };
    if (node.kind != Kind::real || std::ranges::all_of(node.operands, is_constant)) return zero_;

    const int a = node.operands.front();
    const int b = node.operands.back();
    const int da = derivatives_[a];
    const int db = derivatives_[b];
    switch (node.op) {
      case negate: return make(negate, {da});
      case add:
      case subtract: return make(node.op, {da, db});
      case multiply: return make(add, {times(da, b), times(db, a)});
      case divide: return over(make(subtract, {da, times(db, y)}), b);
      case select: return make(select, {a, derivatives_[node.operands[1]], db});
      case min: return if_less(a, b, da, db);
      case max: return if_less(b, a, da, db);
      case abs: return if_less(a, zero_, make(negate, {da}), if_less(zero_, a, da, zero_));
      case exp: return times(da, y);
      case exp2: return times(da, make(multiply, {y, number(std::numbers::ln2_v<float>)}));
      case log: return over(da, a);
      case log2: return over(da, make(multiply, {a, number(std::numbers::ln2_v<float>)}));
      case tanh: return times(da, make(subtract, {one_, make(multiply, {y, y})}));
      case sqrt: return over(da, make(add, {y, y}));
      case sigmoid: return times(da, make(multiply, {y, make(sigmoid, {make(negate, {a})})}));
      case sin: return times(da, make(cos, {a}));
      case cos: return times(da, make(negate, {make(sin, {a})}));
      case pow: {
        const int by_base = times(times(da, b), make(pow, {a, make(subtract, {b, one_})}));
        return make(add, {by_base, times(times(db, y), make(log, {a}))});
      }
      default: return zero_;
    }
  }

  int append(Node node) {
    tree_.push_back(std::move(node));
    return static_cast<int>(tree_.size()) - 1;
  }
  int number(double value) { return append({.kind = Kind::real, .value = value}); }
  int make(Op op, std::vector<int> operands) {
    const bool compares = op == Op::less || op == Op::equal;
    return append({op, compares ? Kind::boolean : Kind::real, std::move(operands)});
  }
  int if_less(int a, int b, int then, int otherwise) {
    return make(Op::select, {make(Op::less, {a, b}), then, otherwise});
  }
  /// Returns a node that is 0 where `factor` is 0, and `product` elsewhere.
  int zero_with(int factor, int product) {
    const Node& node = tree_[factor];
    if (node.op == Op::constant && node.value != 0) return product;
    return make(Op::select, {make(Op::equal, {factor, zero_}), zero_, product});
  }

  // In the chain rule a factor of 0 outweighs an infinite one. Otherwise the flat side of
  // sqrt(max(s, 0)), or of tanh(exp(s)), would have a derivative of NaN.
  int times(int derivative, int factor) {
    if (derivative == zero_) return zero_;
    if (derivative == one_) return factor;
    return zero_with(derivative, zero_with(factor, make(Op::multiply, {derivative, factor})));
  }
  int over(int derivative, int divisor) {
    return zero_with(derivative, make(Op::divide, {derivative, divisor}));
  }

  Expression tree_;
  std::optional<Site> by_;
  int zero_ = number(0);  // This is the first node after the score's own.
  int one_ = number(1);
  std::vector<int> derivatives_;
};

}  // namespace

std::vector<Site> sites_of(const Expression& score) {
  std::vector<Site> sites;
  for (int n = 0; n < std::ssize(score); ++n) {
    const Node& node = score[n];
    const bool new_scalar =
        node.op == Op::param && std::ranges::count(sites, node.param, &Site::param) == 0;
    if (node.kind == Kind::real && (new_scalar || node.op == Op::element))
      sites.push_back({node.param, n});
  }
  return sites;
}

Expression differentiate(const Expression& score, std::optional<Site> by) {
  return Differentiator(score, by).run();
}

}  // namespace attnc::dsl
