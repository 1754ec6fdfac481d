// Plain attention in f64, straight from docs/attention.md. It shares the spec's parser with the
// kernels, but none of their arithmetic. Tests, benchmarks and the tuner check them against it.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <vector>

#include "dsl/language/spec.h"
#include "tools/reference/evaluate.h"

namespace attnc::reference {

struct Row {
  std::vector<double> weights, output;
  double log_sum_exp;
  std::vector<double> softmax;  ///< The weights before dropout.
  std::vector<double> slopes;   ///< The derivative of each logit with respect to q.k.
  double sink_weight;
  std::vector<Position> positions;  ///< What the spec's score took, if there is one.
};

/// Computes query `i` of sequence `b` and head `h`. `args` must be valid, and `spec` must be the
/// one that its library was generated from.
Row attend(const attnc_attention_args& args, const dsl::Spec& spec, int64_t b, int64_t h,
           int64_t i);

/// Accumulates a relative L2 error. NaN and infinity must be matched exactly.
class Distance {
 public:
  void add(double actual, double expected);
  double relative() const;

 private:
  double error_ = 0, norm_ = 0;
};

struct Errors {
  Distance output, log_sum_exp;
};

/// Compares the outputs in `args` with the reference, on every `step`-th row.
Errors compare(const attnc_attention_args& args, const dsl::Spec& spec = {}, int64_t step = 1);

}  // namespace attnc::reference
