// The query rows of a work item, and the tables that describe them to kernels.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/base/arena.h"
#include "runtime/base/tensor.h"
#include "runtime/call/problem.h"

namespace attnc::runtime {

/// Rows of one sequence that read one key head, or all the rows of each key head of a stripe in
/// turn. The positions of a key head's rows do not decrease.
class QueryRows {
 public:
  QueryRows(Arena& arena, int64_t capacity);

  /// `rows` numbers the rows of `group` query by query, so that neighbours see the same keys.
  void assign(const Problem& problem, const Sequence& of, Range group, Range rows);
  /// Chosen queries of one head, in ascending order.
  void assign(const Problem& problem, const Sequence& of, int32_t head, const int32_t* chosen,
              int64_t chosen_count);

  /// Moves on to the same rows of the next key head.
  void next_group(const Problem& problem);

  /// Gives every row this band.
  void see_only(Range keys) const {
    std::fill_n(band_begins, count, i32(keys.begin));
    std::fill_n(band_ends, count, i32(keys.end));
  }

  /// Points `pointers` at these rows of a tensor shaped as q is.
  void locate(const attnc_tensor& tensor, int64_t batch, int64_t first_row,
              const void** pointers) const {
    locate(tensor, batch, heads, first_row, pointers);
  }

  /// Row r's one f32, of a tensor that is shaped as the log-sum-exp is.
  float& scalar(const attnc_tensor& t, int64_t r) const {
    return scalar_of(t, sequence.q_batch, heads[r], sequence.q_start + queries[r]);
  }
  /// Row r's first f32, of a tensor that is shaped as the mask is.
  float& mask_element(const attnc_tensor& t, int64_t r) const {
    return scalar_of(broadcast(t), sequence.index, head_names[r], queries[r]);
  }

  /// The keys inside the band of some, or of all, of `rows`.
  Range seen_by_any(Range rows) const { return {band_begins[rows.begin], band_ends[rows.last()]}; }
  Range seen_by_all(Range rows) const { return {band_begins[rows.last()], band_ends[rows.begin]}; }
  bool are_consecutive() const { return are_consecutive_; }
  Range all() const { return {0, count}; }
  Range query_range() const { return {queries[0], queries[count - 1] + 1}; }

  /// The rows that read one of `key_heads`.
  Range reading(int64_t kv_head) const { return all().piece(kv_head - key_heads.begin, each_); }
  int64_t key_head_of(int64_t row) const { return key_heads.begin + (row / each_); }

  Sequence sequence{};
  Range head_range, key_heads;
  int64_t count = 0;

  // An entry for each row.
  int32_t *queries, *heads, *head_names, *positions, *band_begins, *band_ends;
  float *slopes, *mask_slopes;
  abi::Stream* streams;
  const void** mask_rows;

 private:
  void describe(const Problem& problem);
  void describe_heads(const Problem& problem);
  void locate(const attnc_tensor& tensor, int64_t batch, const int32_t* by_head, int64_t first_row,
              const void** pointers) const;

  int64_t each_ = 0;              // How many rows read each key head.
  bool are_consecutive_ = false;  // Whether these are successive queries of one head.
};

}  // namespace attnc::runtime
