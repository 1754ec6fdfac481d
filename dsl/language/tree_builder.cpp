#include "dsl/language/tree_builder.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "dsl/language/parser.h"

namespace attnc::dsl {

Term TreeBuilder::append(Node node, const std::vector<Term>& operands, size_t offset) {
  if (std::ssize(nodes_) >= kMaxNodes) {
    throw ExpressionError(offset, fmt::format("the expression is longer than the limit of {} "
                                              "values and operations",
                                              kMaxNodes));
  }
  for (const Term operand : operands) node.operands.push_back(operand.node);
  facts_.push_back({is_whole(node), constant_value(node)});
  nodes_.push_back(std::move(node));
  return {static_cast<int>(nodes_.size()) - 1, offset};
}

Term TreeBuilder::leaf(Node node, size_t offset) { return append(std::move(node), {}, offset); }

Term TreeBuilder::convert(Term term, Kind kind) {
  if (kind_of(term) == kind) return term;
  return append({.op = Op::convert, .kind = kind}, {term}, term.offset);
}

// Converts the terms from `first` on to a common kind, as C's usual conversions do.
Kind TreeBuilder::promote(std::vector<Term>& terms, size_t first, Kind at_least) {
  Kind kind = at_least;
  for (size_t i = first; i < terms.size(); ++i) kind = std::max(kind, kind_of(terms[i]));
  for (size_t i = first; i < terms.size(); ++i) terms[i] = convert(terms[i], kind);
  return kind;
}

void TreeBuilder::require_condition(Term term) const {
  if (kind_of(term) == Kind::boolean) return;
  throw ExpressionError(term.offset,
                        "expected a condition, but this is a number; compare it, as in 'x != 0'");
}

// C accepts `0 <= q - k < span`, but compares a condition with `span`. Here that is an error.
void TreeBuilder::require_comparable(Op op, const std::vector<Term>& operands) const {
  const auto is_condition = [&](Term term) { return kind_of(term) == Kind::boolean; };
  const auto conditions = std::ranges::count_if(operands, is_condition);
  if (conditions == 0 || (conditions == 2 && op == Op::equal)) return;
  throw ExpressionError(std::ranges::find_if(operands, is_condition)->offset,
                        "this is a condition, which cannot be ordered or compared with a number; "
                        "write 'a < b && b < c' for 'a < b < c'");
}

void TreeBuilder::require_divisor(Op op, const std::vector<Term>& operands) const {
  for (const Term term : operands) {
    if (op == Op::modulo && kind_of(term) == Kind::real) {
      throw ExpressionError(term.offset, "'%' needs integers, but this is a real number");
    }
  }
  if (facts_[operands[1].node].constant == 0.0) {
    throw ExpressionError(operands[1].offset, "division by zero");
  }
}

std::optional<double> TreeBuilder::constant_value(const Node& node) const {
  std::vector<double> x;
  for (const int operand : node.operands) {
    const std::optional<double> value = facts_[operand].constant;
    if (!value) return std::nullopt;
    x.push_back(*value);
  }
  switch (node.op) {
    case Op::constant: return node.value;
    case Op::convert: return node.kind == Kind::real ? x[0] : std::trunc(x[0]);
    case Op::negate: return -x[0];
    case Op::add: return x[0] + x[1];
    case Op::subtract: return x[0] - x[1];
    case Op::multiply: return x[0] * x[1];
    case Op::divide: return node.kind == Kind::real ? x[0] / x[1] : std::floor(x[0] / x[1]);
    case Op::modulo: return x[0] - (std::floor(x[0] / x[1]) * x[1]);
    case Op::abs: return std::abs(x[0]);
    case Op::min: return std::min(x[0], x[1]);
    case Op::max: return std::max(x[0], x[1]);
    case Op::floor: return std::floor(x[0]);
    default: return std::nullopt;
  }
}

// Whether a node never has a fraction, so that it may index an array even if it is real.
bool TreeBuilder::is_whole(const Node& node) const {
  if (node.kind != Kind::real) return true;
  switch (node.op) {
    case Op::floor:
    case Op::convert: return true;
    case Op::negate:
    case Op::add:
    case Op::subtract:
    case Op::multiply:
    case Op::select:
    case Op::abs:
    case Op::min:
    case Op::max:
      return std::ranges::all_of(node.operands, [&](int x) { return facts_[x].is_whole; });
    default: return false;
  }
}

Term TreeBuilder::element(int index, const Param& param, std::vector<Term> subscripts,
                          size_t offset) {
  for (Term& subscript : subscripts) {
    if (kind_of(subscript) == Kind::boolean || !facts_[subscript.node].is_whole) {
      throw ExpressionError(subscript.offset,
                            "an index must be an integer; round a real number with floor()");
    }
    subscript = convert(subscript, Kind::integer);
  }
  return append({.op = Op::element, .kind = param.kind, .param = index}, subscripts, offset);
}

Term TreeBuilder::cast(Term term, Kind kind) {
  if (kind != Kind::boolean || kind_of(term) == kind) return convert(term, kind);
  const Term is_zero = apply(Op::equal, {term, leaf({}, term.offset)}, term.offset);
  return apply(Op::logical_not, {is_zero}, term.offset);
}

Term TreeBuilder::complement(Term term) {
  if (kind_of(term) == Kind::boolean) return apply(Op::logical_not, {term}, term.offset);
  return bitwise(Op::bit_xor, {term, leaf({.value = -1}, term.offset)}, term.offset);
}

// C reads `k & 1 == 0` as `k & (1 == 0)`. Here a condition beside a number is an error.
Term TreeBuilder::bitwise(Op op, std::vector<Term> operands, size_t offset) {
  const auto is_condition = [&](Term term) { return kind_of(term) == Kind::boolean; };
  if (std::ranges::all_of(operands, is_condition) && op <= Op::bit_xor) {
    if (op != Op::bit_xor)
      return apply(op == Op::bit_and ? Op::logical_and : Op::logical_or, operands, offset);
    return apply(Op::logical_not, {apply(Op::equal, operands, offset)}, offset);
  }
  for (const Term term : operands) {
    if (kind_of(term) == Kind::integer) continue;
    throw ExpressionError(term.offset, is_condition(term)
                                           ? "a bit operation needs integers, but this is a "
                                             "condition; write '(a & b) == c' with its brackets"
                                           : "a bit operation needs integers, but this is real");
  }
  return append({.op = op}, operands, offset);
}

// Small whole powers are common, and products are faster and more exact than a logarithm.
std::optional<Term> TreeBuilder::power_by_products(Term base, Term exponent, size_t offset) {
  const double count = facts_[exponent.node].constant.value_or(0);
  if (count != 2 && count != 3 && count != 4) return std::nullopt;
  const Term square = apply(Op::multiply, {base, base}, offset);
  return count == 2 ? square : apply(Op::multiply, {square, count == 3 ? base : square}, offset);
}

Term TreeBuilder::apply(Op op, std::vector<Term> operands, size_t offset) {
  Kind kind = Kind::boolean;
  switch (op) {
    case Op::logical_not:
    case Op::logical_and:
    case Op::logical_or:
      for (const Term term : operands) require_condition(term);
      break;
    case Op::less:
    case Op::less_equal:
    case Op::equal:
      require_comparable(op, operands);
      promote(operands, 0, Kind::integer);
      break;
    case Op::select:
      require_condition(operands[0]);
      kind = promote(operands, 1, Kind::boolean);
      break;
    case Op::bit_and:
    case Op::bit_or:
    case Op::bit_xor:
    case Op::shift_left:
    case Op::shift_right: return bitwise(op, operands, offset);
    case Op::pow:
      kind = promote(operands, 0, Kind::real);
      if (const auto product = power_by_products(operands[0], operands[1], offset)) return *product;
      break;
    case Op::sigmoid:
    case Op::log2:
    case Op::sin:
    case Op::cos:
    case Op::exp:
    case Op::exp2:
    case Op::log:
    case Op::tanh:
    case Op::sqrt:
    case Op::floor: kind = promote(operands, 0, Kind::real); break;
    case Op::divide:
    case Op::modulo: require_divisor(op, operands); [[fallthrough]];
    default: kind = promote(operands, 0, Kind::integer);
  }
  return append({.op = op, .kind = kind}, operands, offset);
}

Expression TreeBuilder::finish(Term root, std::optional<Kind> result) && {
  if (!result) return std::move(nodes_);
  if (result == Kind::boolean) {
    require_condition(root);
  } else if (kind_of(root) == Kind::boolean) {
    throw ExpressionError(root.offset, "expected a number, but this is a condition");
  }
  convert(root, *result);
  return std::move(nodes_);
}

}  // namespace attnc::dsl
