// What the kernels of the backward pass read and write besides what attention does.
#pragma once

#include <array>

#include "compiler/cuda/common/work.h"
#include "dsl/algorithm/gradient.h"

namespace attnc::compiler::cuda {

/// ATTNC_GRADIENT(values, summand) is that field of abi::cuda::GradientArgs.
#define ATTNC_GRADIENT(values, member) ATTNC_FIELD(values, GradientArgs, member)

class GradientWork {
 public:
  using Field = size_t;
  static constexpr Field kPeak = offsetof(abi::cuda::RowRecord, peak),
                         kShare = offsetof(abi::cuda::RowRecord, share),
                         kDelta = offsetof(abi::cuda::RowRecord, delta),
                         kSink = offsetof(abi::cuda::RowRecord, d_sink);

  GradientWork(Values& values, const Work& work)
      : d_out(ATTNC_VIEW(values, GradientArgs, d_out)),
        d_q(ATTNC_VIEW(values, GradientArgs, d_q)),
        d_k(ATTNC_VIEW(values, GradientArgs, d_k)),
        d_v(ATTNC_VIEW(values, GradientArgs, d_v)),
        work_(work),
        d_lse_(ATTNC_VIEW(values, GradientArgs, d_lse)),
        records_(ATTNC_VIEW(values, GradientArgs, records)) {}

  /// Returns the inputs of the gradient that a row's record holds.
  static std::array<std::pair<Func, Field>, 3> inputs_of(const dsl::Gradient& g) {
    return {{{g.peak, kPeak}, {g.share, kShare}, {g.delta, kDelta}}};
  }

  Expr address_of(Field field, const Expr& i) const {
    return work_.record_address(records_, i) + static_cast<int>(field);
  }
  /// A row that the tile lacks has the highest peak, and so no weights.
  Expr read(Field field, const Expr& i) const {
    const Expr value = load(Halide::Float(32), address_of(field, i));
    return field == kPeak ? select(i < work_.row_count(), value, -dsl::kLowest) : value;
  }

  /// The scores of such a row are 0, of which a spec's score may make NaN. This hides them.
  Expr logit_of_real_row(const Expr& logit, const Expr& i) const {
    return Halide::strict_float(select(i < work_.row_count(), logit, -dsl::kInfinity));
  }

  /// Returns all of a row's record but its peak, from the sums of a walk over its keys.
  std::array<std::pair<Field, Expr>, 3> record(const Expr& i, const Expr& max, const Expr& sum,
                                               const Expr& total) const {
    const dsl::Epilogue row = work_.epilogue(i, max, sum);
    const Expr d_lse = load(Halide::Float(32), work_.row_address(d_lse_, i), d_lse_.is_present());
    const dsl::RowGradient gradient(row, total, d_lse, work_.sink(i));
    return {{{kShare, row.factor}, {kDelta, gradient.delta}, {kSink, gradient.d_sink}}};
  }

  View d_out, d_q, d_k, d_v;

 private:
  const Work& work_;
  View d_lse_, records_;
};

}  // namespace attnc::compiler::cuda
