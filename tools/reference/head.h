// Where a head's rows are, in any layout of a call's tensors.
#pragma once

#include <attnc/attnc.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "tools/reference/elements.h"

namespace attnc::reference {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

inline int64_t sequence_count(const attnc_attention_args& a) {
  return a.q_starts ? a.sequences : a.q.shape[0];
}

inline double scale_of(const attnc_attention_args& a) {
  return a.has_scale ? a.scale : 1 / std::sqrt(a.q.shape[3]);
}

inline double dot(std::span<const double> x, std::span<const double> y) {
  return std::transform_reduce(x.begin(), x.end(), y.begin(), 0.0);
}

inline void add_multiple(std::span<double> sum, double factor, std::span<const double> x) {
  for (size_t d = 0; d < x.size(); ++d) sum[d] += factor * x[d];
}

/// One head of one sequence, however it is stored.
class Head {
 public:
  Head(const attnc_attention_args& args, int64_t sequence, int64_t head)
      : a_(args), b_(sequence), h_(head) {}

  int64_t q_length() const {
    return a_.q_starts ? a_.q_starts[b_ + 1] - a_.q_starts[b_] : a_.q.shape[2];
  }

  int64_t kv_length() const {
    if (a_.kv_lengths) return a_.kv_lengths[b_];
    return a_.kv_starts ? a_.kv_starts[b_ + 1] - a_.kv_starts[b_] : a_.k.shape[2];
  }

  int64_t position(int64_t i) const {
    if (a_.q_offsets) return a_.q_offsets[b_] + i;
    return (a_.has_q_offset ? a_.q_offset : kv_length() - q_length()) + i;
  }

  /// These return the index of query i in q, of key j in k, and of the pair (i, j) in the mask.
  Index query(int64_t i) const {
    return a_.q_starts ? Index{0, h_, a_.q_starts[b_] + i, 0} : Index{b_, h_, i, 0};
  }
  Index key(int64_t j) const {
    const int64_t head = h_ / (a_.q.shape[1] / a_.k.shape[1]);
    if (a_.kv_starts) return {0, head, a_.kv_starts[b_] + j, 0};
    if (!a_.page_table) return {b_, head, j, 0};
    const int64_t size = a_.k.shape[2];
    return {a_.page_table[(b_ * a_.pages_per_sequence) + (j / size)], head, j % size, 0};
  }
  Index pair(int64_t i, int64_t j) const {
    const auto spread = [&](int axis, int64_t n) { return a_.mask.shape[axis] == 1 ? 0 : n; };
    return {spread(0, b_), spread(1, h_), spread(2, i), spread(3, j)};
  }

  /// Whether query i may see each key, as far as the indices say.
  std::vector<bool> chosen(int64_t i) const {
    std::vector<bool> keys(kv_length(), a_.index_heads == 0);
    const auto [batch, head, row, first] = query(i);
    const int64_t list = (batch * a_.index_heads) + (h_ * a_.index_heads / a_.q.shape[1]);
    for (int64_t n = 0; n < a_.index_count; ++n) {
      const int32_t j = a_.indices[(((list * a_.q.shape[2]) + row) * a_.index_count) + n];
      if (j >= 0 && j < kv_length()) keys[j] = true;
    }
    return keys;
  }

  /// Returns row i of q, or of a tensor that has a row for each query.
  std::vector<double> by_query(const attnc_tensor& t, int64_t i) const {
    std::vector<double> row;
    load_row(t, query(i), row);
    return row;
  }

  /// Reads row j of k or v, and applies its scale if it is quantised.
  void by_key(const attnc_tensor& t, const attnc_tensor& scales, int64_t j,
              std::vector<double>& row) const {
    load_row(t, key(j), row);
    if (t.dtype != ATTNC_I8) return;
    const double scale = at(scales, key(j));
    for (double& value : row) value *= scale;
  }

  /// Returns an element of the dense mask. A boolean becomes 0 or -infinity.
  double bias(int64_t i, int64_t j) const {
    const attnc_tensor& m = a_.mask;
    if (m.dtype == ATTNC_NONE) return 0;
    const double value = at(m, pair(i, j));
    if (m.dtype != ATTNC_BOOL) return value * (a_.mask_slopes ? a_.mask_slopes[h_] : 1);
    return value != 0 ? 0 : -kInfinity;
  }

 private:
  const attnc_attention_args& a_;
  int64_t b_, h_;
};

}  // namespace attnc::reference
