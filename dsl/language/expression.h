// The typed tree of a `score` or `mask` expression, which every back end lowers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace attnc::dsl {

/// Integers have 32 bits and wrap; reals are IEEE f32.
enum class Kind : uint8_t { boolean, integer, real };

/// A run-time argument of the spec: a scalar with a default, or an array.
struct Param {
  static constexpr int kMaxRank = 2;

  std::string name;
  Kind kind = Kind::real;
  int rank = 0;
  double default_value = 0;
};

// Tuning files store a hash of these numbers, so new operators go at the end.
// clang-format off
enum class Op : uint8_t {
  constant, param, element,
  score, batch, head, query, key,  // s, b, h, q, k
  convert,                         // converts its operand to the node's kind
  negate, add, subtract, multiply, divide, modulo,
  less, less_equal, equal,
  logical_not, logical_and, logical_or, select,
  abs, min, max, exp, exp2, log, tanh, sqrt, floor,
};
// clang-format on

struct Node {
  Op op = Op::constant;
  Kind kind = Kind::integer;
  std::vector<int> operands;  ///< These earlier nodes already have the kinds that `op` needs.
  double value = 0;           ///< A constant's value.
  int param = -1;             ///< The index of the param that a `param` or an `element` reads.
};

/// Operands come before their users and the root is last, so a lowering is one loop.
using Expression = std::vector<Node>;

}  // namespace attnc::dsl
