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
  static constexpr int kMaxRank = 4;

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
  row, q_length, kv_length,
  size,                            // an array's extent along the axis that is the node's value
  sigmoid, log2, pow, sin, cos,
  bit_and, bit_or, bit_xor, shift_left, shift_right,
};
// clang-format on

struct Node {
  Op op = Op::constant;
  Kind kind = Kind::integer;
  std::vector<int> operands;  ///< These earlier nodes already have the kinds that `op` needs.
  double value = 0;           ///< A constant's value.
  int param = -1;             ///< The index of the param of a `param`, an `element` or a `size`.
};

/// Operands come before their users and the root is last, so a lowering is one loop.
using Expression = std::vector<Node>;

}  // namespace attnc::dsl
