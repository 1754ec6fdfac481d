#include "dsl/scalar/lowering.h"

#include <cstdint>
#include <stdexcept>

namespace attnc::dsl {
namespace {

using Halide::cast;
using Halide::reinterpret;
using Halide::strict_float;

// Halide takes signed overflow to be impossible, so wrapping arithmetic is done unsigned.
Expr as_unsigned(const Expr& x) { return reinterpret<uint32_t>(x); }
Expr as_signed(const Expr& x) { return reinterpret<int32_t>(x); }

// Rounds down, as Python does. Halide gives 0 for a zero divisor.
Expr floor_divide(const Expr& a, const Expr& b) {
  if (const auto bits = exponent_of(b)) return a >> *bits;
  const Expr differ = (a < 0) != (b < 0);
  const Expr quotient = (abs(a) + select(differ, abs(b) - 1, 0)) / abs(b);
  return as_signed(select(differ, 0 - quotient, quotient));
}

Expr floor_modulo(const Expr& a, const Expr& b) {
  if (const auto bits = exponent_of(b)) return a & ((1 << *bits) - 1);
  const Expr multiple = as_unsigned(floor_divide(a, b)) * as_unsigned(b);
  return select(b == 0, 0, as_signed(as_unsigned(a) - multiple));
}

// Rounds towards zero. It saturates, and takes NaN to the lowest value.
Expr to_integer(const Expr& x) {
  constexpr float kLimit = 0x1p30f;
  return cast<int32_t>(strict_float(min(max(x, -kLimit), kLimit)));
}

Expr integer_operation(Op op, const std::vector<Expr>& x) {
  switch (op) {
    case Op::negate: return as_signed(0 - as_unsigned(x[0]));
    case Op::add: return as_signed(as_unsigned(x[0]) + as_unsigned(x[1]));
    case Op::subtract: return as_signed(as_unsigned(x[0]) - as_unsigned(x[1]));
    case Op::multiply: return as_signed(as_unsigned(x[0]) * as_unsigned(x[1]));
    case Op::divide: return floor_divide(x[0], x[1]);
    case Op::modulo: return floor_modulo(x[0], x[1]);
    case Op::abs: return as_signed(abs(x[0]));
    case Op::min: return min(x[0], x[1]);
    case Op::max: return max(x[0], x[1]);
    case Op::bit_and: return x[0] & x[1];
    case Op::bit_or: return x[0] | x[1];
    case Op::bit_xor: return x[0] ^ x[1];
    // As in PyTorch, a count outside 0 to 31 shifts every bit out.
    case Op::shift_left:
      return select(as_unsigned(x[1]) < 32,
                    as_signed(as_unsigned(x[0]) << (as_unsigned(x[1]) & 31)), 0);
    case Op::shift_right: return x[0] >> min(as_unsigned(x[1]), 31);
    case Op::convert: return x[0].type().is_bool() ? cast<int32_t>(x[0]) : to_integer(x[0]);
    default: throw std::logic_error("not an integer operation");
  }
}

Expr real_operation(Op op, const std::vector<Expr>& x) {
  switch (op) {
    case Op::negate: return strict_float(x[0] * -1.0f);
    case Op::add: return strict_float(x[0] + x[1]);
    case Op::subtract: return strict_float(x[0] - x[1]);
    case Op::multiply: return strict_float(x[0] * x[1]);
    // Halide refuses a divisor that it can fold to 0, such as k - k. The factor of 1 hides that
    // from Halide, and LLVM removes it.
    case Op::divide: return strict_float(x[0] / (x[1] * 1.0f));
    case Op::abs: return reinterpret<float>(as_unsigned(x[0]) & 0x7FFFFFFF);
    // NaN on either side gives NaN, so that min(s, 30) does not hide one.
    case Op::min: return strict_float(select(x[0] != x[0] || x[0] < x[1], x[0], x[1]));
    case Op::max: return strict_float(select(x[0] != x[0] || x[0] > x[1], x[0], x[1]));
    case Op::exp: return exp_of(x[0]);
    case Op::exp2: return exp2_of(x[0]);
    case Op::log: return log_of(x[0]);
    case Op::tanh: return tanh_of(x[0]);
    case Op::sigmoid: return sigmoid_of(x[0]);
    case Op::log2: return log2_of(x[0]);
    case Op::pow: return pow_of(x[0], x[1]);
    case Op::sin: return sin_of(x[0]);
    case Op::cos: return cos_of(x[0]);
    case Op::sqrt: return sqrt(x[0]);
    case Op::floor: return floor(x[0]);
    case Op::convert: return cast<float>(x[0]);
    default: throw std::logic_error("not a real operation");
  }
}

Expr element_of(const ParamValue& param, const std::vector<Expr>& subscripts) {
  std::vector<Expr> index;
  for (size_t i = subscripts.size(); i-- > 0;) {
    index.push_back(clamp(subscripts[i], 0, param.shape[i] - 1));
  }
  return param.array(index);
}

}  // namespace

Halide::Type type_of(Kind kind) {
  if (kind == Kind::boolean) return Halide::Bool();
  return kind == Kind::integer ? Halide::Int(32) : Halide::Float(32);
}

Expr lower_operation(const Node& node, const std::vector<Expr>& x) {
  switch (node.op) {
    case Op::less: return strict_float(x[0] < x[1]);
    // On x86 Halide turns even a strict a <= b into !(a > b), which is true of NaN.
    case Op::less_equal: return strict_float(x[0] < x[1] || x[0] == x[1]);
    case Op::equal: return strict_float(x[0] == x[1]);
    case Op::logical_not: return !x[0];
    case Op::logical_and: return x[0] && x[1];
    case Op::logical_or: return x[0] || x[1];
    case Op::select: return select(x[0], x[1], x[2]);
    default:
      return node.kind == Kind::real ? real_operation(node.op, x) : integer_operation(node.op, x);
  }
}

Expr lower(const Expression& expression, const Point<Expr>& at,
           const std::vector<ParamValue>& params) {
  Lets lets;
  std::vector<Expr> values;
  for (const Node& node : expression) {
    std::vector<Expr> operands;
    operands.reserve(node.operands.size());
    for (const int operand : node.operands) operands.push_back(values[operand]);
    values.push_back(lets.bind([&]() -> Expr {
      switch (node.op) {
        case Op::constant: return constant(type_of(node.kind), node.value);
        case Op::param: return params[node.param].scalar;
        case Op::element: return element_of(params[node.param], operands);
        case Op::score: return at.score;
        case Op::batch: return at.batch;
        case Op::head: return at.head;
        case Op::query: return at.query;
        case Op::key: return at.key;
        case Op::row: return at.row;
        case Op::q_length: return at.q_length;
        case Op::kv_length: return at.kv_length;
        case Op::size: return params[node.param].shape.at(static_cast<size_t>(node.value));
        default: return lower_operation(node, operands);
      }
    }()));
  }
  return lets.around(values.back());
}

Expr lower_offset(const Expression& expression, int node, const Point<Expr>& at,
                  const std::vector<ParamValue>& params) {
  const ParamValue& param = params[expression[node].param];
  Expr offset = 0;
  for (size_t axis = 0; axis < param.shape.size(); ++axis) {
    const auto end = expression.begin() + expression[node].operands[axis] + 1;
    const Expr subscript = lower({expression.begin(), end}, at, params);
    offset = (offset * param.shape[axis]) + clamp(subscript, 0, param.shape[axis] - 1);
  }
  return offset;
}

}  // namespace attnc::dsl
