// Attention over some of the keys, not yet normalised (see dsl/algorithm/attention.h).
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "runtime/base/arena.h"
#include "runtime/base/tensor.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

/// Sums of `terms` weights, each divided by 2^headroom, stay below 1.
inline int32_t headroom_for(int64_t terms) {
  return i32(std::bit_width(static_cast<uint64_t>(terms)));
}

struct Partial {
  Partial(Arena& arena, int64_t rows, int64_t padded_width)
      : stride(padded_width),
        max(arena.take<float>(rows)),
        sum(arena.take<float>(rows)),
        values(arena.take<float>(rows, padded_width)) {}

  void clear(int64_t rows) const {
    std::fill_n(max, rows, std::numeric_limits<float>::lowest());
    std::fill_n(sum, rows, 0.0f);
    std::fill_n(values, rows * stride, 0.0f);
  }

  /// Makes each row's maximum and sum those of one term with this logit, or of none for -infinity.
  template <class Logit>
  void set_logits(const abi::TargetKernels& kernels, int64_t rows, int32_t headroom,
                  Logit logit_of) const {
    for (int64_t r = 0; r < rows; ++r) max[r] = logit_of(r);
    call(kernels.from_logit, {max, sum, i32(rows), headroom});
  }

  /// Returns each row's log-sum-exp, which takes the place of its maximum.
  const float* take_log_sum_exps(const abi::TargetKernels& kernels, int64_t rows,
                                 int32_t headroom) const {
    call(kernels.to_logit, {max, sum, i32(rows), headroom});
    return max;
  }

  void merge(const abi::TargetKernels& kernels, const Partial& other, int64_t rows) const {
    call(kernels.merge, {max, sum, values, other.max, other.sum, other.values, i32(rows),
                         i32(stride / kernels.lanes)});
  }

  /// Writes values / sum to the first `rows` of `out`. See dsl::weighted_mean for `limit`.
  void normalize(const abi::TargetKernels& kernels, abi::Rows out, attnc_dtype type, int64_t rows,
                 int64_t width, float limit = INFINITY) const {
    call(kernels.narrow[kernel_type(type)],
         {values, sum, out, i32(stride), i32(rows), i32(width), limit});
  }

  int64_t stride;
  float *max, *sum, *values;
};

}  // namespace attnc::runtime
