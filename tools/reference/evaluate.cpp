#include "tools/reference/evaluate.h"

#include <attnc/attnc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <numbers>

#include "compiler/base/params.h"
#include "dsl/language/parser.h"

namespace attnc::reference {
namespace {

using dsl::Kind;
using dsl::Op;
using Operands = std::array<double, dsl::Param::kMaxRank>;

/// One element of a param, or `s` if the param is -1.
struct Variable {
  int param = -1;
  int64_t element = 0;
};

const char* field_of(const dsl::Spec& spec, const void* params, int index) {
  return static_cast<const char*>(params) + compiler::param_offset(spec.params, index);
}

int32_t extent_of(const dsl::Spec& spec, const void* params, int index, int axis) {
  const char* const shape = field_of(spec, params, index) + offsetof(attnc_i32_array4, shape);
  return reinterpret_cast<const int32_t*>(shape)[axis];
}

int64_t element_at(const dsl::Spec& spec, const void* params, int index,
                   const Operands& subscripts) {
  int64_t element = 0;
  for (int d = 0; d < spec.params[index].rank; ++d) {
    const int32_t extent = extent_of(spec, params, index, d);
    element = (element * extent) + std::clamp<int64_t>(std::llround(subscripts[d]), 0, extent - 1);
  }
  return element;
}

double read_param(const dsl::Spec& spec, const void* params, int index, int64_t element) {
  const dsl::Param& param = spec.params[index];
  if (!params)
    return param.kind == Kind::real ? static_cast<float>(param.default_value) : param.default_value;
  const void* item = field_of(spec, params, index);
  if (param.rank > 0) item = *static_cast<const int32_t* const*>(item) + element;
  if (param.kind == Kind::real) return *static_cast<const float*>(item);
  const int32_t value = *static_cast<const int32_t*>(item);
  return param.kind == Kind::boolean && value != 0 ? 1 : value;
}

double integer_operation(Op op, double x, double y) {
  if (op == Op::convert)
    return std::isnan(x) ? -0x1p30 : std::trunc(std::clamp(x, -0x1p30, 0x1p30));
  const auto a = static_cast<int64_t>(x);
  const auto b = static_cast<int64_t>(y);
  const int64_t quotient = b == 0 ? 0 : (a / b) - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
  const auto wrap = [](int64_t value) { return static_cast<int32_t>(value); };
  switch (op) {
    case Op::negate: return wrap(-a);
    case Op::add: return wrap(a + b);
    case Op::subtract: return wrap(a - b);
    case Op::multiply: return wrap(a * b);
    case Op::divide: return wrap(quotient);
    case Op::modulo: return b == 0 ? 0 : wrap(a - (quotient * b));
    case Op::abs: return wrap(std::abs(a));
    case Op::bit_and: return wrap(a & b);
    case Op::bit_or: return wrap(a | b);
    case Op::bit_xor: return wrap(a ^ b);
    case Op::shift_left: return b < 0 || b > 31 ? 0 : wrap(a * (int64_t{1} << b));
    case Op::shift_right: return wrap(a >> (b < 0 || b > 31 ? 31 : b));
    default: return op == Op::min ? std::min(x, y) : std::max(x, y);
  }
}

double real_operation(Op op, double x, double y) {
  switch (op) {
    case Op::negate: return -x;
    case Op::add: return x + y;
    case Op::subtract: return x - y;
    case Op::multiply: return x * y;
    case Op::divide: return x / y;
    case Op::abs: return std::abs(x);
    case Op::min: return std::isnan(y) ? y : std::min(x, y);
    case Op::max: return std::isnan(y) ? y : std::max(x, y);
    case Op::exp: return std::exp(x);
    case Op::exp2: return std::exp2(x);
    case Op::log: return std::log(x);
    case Op::tanh: return std::tanh(x);
    case Op::sigmoid: return 1 / (1 + std::exp(-x));
    case Op::log2: return std::log2(x);
    case Op::pow: return std::pow(x, y);
    case Op::sin: return std::sin(x);
    case Op::cos: return std::cos(x);
    case Op::sqrt: return std::sqrt(x);
    case Op::floor: return std::floor(x);
    default: return x;
  }
}

bool condition(Op op, double x, double y) {
  switch (op) {
    case Op::less: return x < y;
    case Op::less_equal: return x <= y;
    case Op::equal: return x == y;
    case Op::logical_not: return x == 0;
    case Op::logical_and: return x != 0 && y != 0;
    default: return x != 0 || y != 0;
  }
}

double slope_of(Op op, const Operands& x, const Operands& dx) {
  const auto term = [](double slope, double factor) {
    return slope == 0 || factor == 0 ? 0 : slope * factor;
  };
  switch (op) {
    case Op::select: return x[0] != 0 ? dx[1] : dx[2];
    case Op::negate: return -dx[0];
    case Op::add: return dx[0] + dx[1];
    case Op::subtract: return dx[0] - dx[1];
    case Op::multiply: return term(dx[0], x[1]) + term(dx[1], x[0]);
    case Op::divide: return term(dx[0], 1 / x[1]) - term(dx[1], x[0] / (x[1] * x[1]));
    case Op::abs: return x[0] == 0 ? 0 : dx[0] * std::copysign(1, x[0]);
    case Op::min: return x[0] < x[1] ? dx[0] : dx[1];
    case Op::max: return x[0] > x[1] ? dx[0] : dx[1];
    case Op::exp: return term(dx[0], std::exp(x[0]));
    case Op::exp2: return term(dx[0], std::exp2(x[0]) * std::numbers::ln2);
    case Op::log: return term(dx[0], 1 / x[0]);
    case Op::tanh: return term(dx[0], std::pow(std::cosh(x[0]), -2));
    case Op::sigmoid: return term(dx[0], 0.25 * std::pow(std::cosh(x[0] / 2), -2));
    case Op::pow:
      return term(term(dx[0], x[1]), std::pow(x[0], x[1] - 1)) +
             term(term(dx[1], std::pow(x[0], x[1])), std::log(x[0]));
    case Op::log2: return term(dx[0], std::numbers::log2e / x[0]);
    case Op::sin: return term(dx[0], std::cos(x[0]));
    case Op::cos: return term(dx[0], -std::sin(x[0]));
    case Op::sqrt: return term(dx[0], 0.5 / std::sqrt(x[0]));
    default: return 0;
  }
}

Dual interpret(const dsl::Expression& expression, const dsl::Spec& spec, const void* params,
               const Position& at, Variable by) {
  const auto value_of = [&](const dsl::Node& node, const Operands& x) -> double {
    switch (node.op) {
      case Op::constant: return node.value;
      case Op::param:
      case Op::element:
        return read_param(spec, params, node.param, element_at(spec, params, node.param, x));
      case Op::size: return extent_of(spec, params, node.param, static_cast<int>(node.value));
      case Op::score: return at.score;
      case Op::batch: return static_cast<double>(at.batch);
      case Op::head: return static_cast<double>(at.head);
      case Op::query: return static_cast<double>(at.query);
      case Op::key: return static_cast<double>(at.key);
      case Op::row: return static_cast<double>(at.row);
      case Op::q_length: return static_cast<double>(at.q_length);
      case Op::kv_length: return static_cast<double>(at.kv_length);
      case Op::select: return x[0] != 0 ? x[1] : x[2];
      default: break;
    }
    if (node.kind == Kind::boolean) return condition(node.op, x[0], x[1]) ? 1 : 0;
    if (node.kind == Kind::integer) return integer_operation(node.op, x[0], x[1]);
    // The language's reals are f32, and the rounding can change a comparison or a floor.
    return static_cast<float>(real_operation(node.op, x[0], x[1]));
  };
  std::array<Dual, dsl::kMaxNodes> values;  // NOLINT(*-member-init): each is set before its use
  for (size_t n = 0; n < expression.size(); ++n) {
    const dsl::Node& node = expression[n];
    Operands x{};
    Operands dx{};
    for (size_t o = 0; o < node.operands.size(); ++o) {
      x[o] = values[node.operands[o]].value;
      dx[o] = values[node.operands[o]].slope;
    }
    values[n] = {value_of(node, x), node.kind == Kind::real ? slope_of(node.op, x, dx) : 0};
    if (by.param < 0 ? node.op == Op::score
                     : node.param == by.param && node.op != Op::size &&
                           element_at(spec, params, by.param, x) == by.element)
      values[n].slope = 1;
  }
  return values.at(expression.size() - 1);
}

}  // namespace

double evaluate(const dsl::Expression& expression, const dsl::Spec& spec, const void* params,
                const Position& at) {
  return interpret(expression, spec, params, at, {}).value;
}

Dual evaluate_dual(const dsl::Expression& expression, const dsl::Spec& spec, const void* params,
                   const Position& at) {
  return interpret(expression, spec, params, at, {});
}

int64_t elements_of(const dsl::Spec& spec, const void* params, int param) {
  int64_t count = 1;
  for (int d = 0; d < spec.params[param].rank; ++d) count *= extent_of(spec, params, param, d);
  return count;
}

double slope_by_param(const dsl::Spec& spec, const void* params, const Position& at, int param,
                      int64_t element) {
  return interpret(spec.score, spec, params, at, {param, element}).slope;
}

}  // namespace attnc::reference
