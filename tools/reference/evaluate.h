// An interpreter of score and mask expressions, which shares nothing with their lowering.
#pragma once

#include <cstdint>

#include "dsl/language/spec.h"

namespace attnc::reference {

struct Position {
  double score;
  int64_t batch, head, query, key, row, q_length, kv_length;
};

/// `params` is the spec's params struct, or null for its defaults. A condition gives 0 or 1.
double evaluate(const dsl::Expression& expression, const dsl::Spec& spec, const void* params,
                const Position& at);

struct Dual {
  double value, slope;  ///< The slope is the derivative with respect to `s`.
};

Dual evaluate_dual(const dsl::Expression& expression, const dsl::Spec& spec, const void* params,
                   const Position& at);

int64_t elements_of(const dsl::Spec& spec, const void* params, int param);

/// The derivative of the spec's score by one element of a param.
double slope_by_param(const dsl::Spec& spec, const void* params, const Position& at, int param,
                      int64_t element);

}  // namespace attnc::reference
