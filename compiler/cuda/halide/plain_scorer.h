// What both passes of attention share in Halide. Every operand is staged as f32 in shared memory,
// so one kernel serves all types, strides and alignments.
#pragma once

#include "compiler/cuda/common/work.h"
#include "compiler/cuda/halide/block_builder.h"

namespace attnc::compiler::cuda {

class PlainScorer {
 protected:
  struct Width {
    Expr exact, padded;
    int most;
  };

  PlainScorer(const dsl::Spec& spec, dsl::HeadShape head, const PlainSchedule& schedule,
              size_t argument_bytes, Keeps keeps = Keeps::rows);

  /// Runs `body` for each visible tile.
  void walk(const std::function<void()>& body);

  /// Stages the tile's rows of a tensor of the queries' type, and zeros for those that it lacks.
  Memory stage_rows(const View& tensor, const Width& width, const Expr& factor = 1.0f);
  /// Stages the queries, and the algorithm's inputs that depend only on the row.
  Memory stage_queries();
  /// Stages keys or values over the last that were staged, and returns them indexed (d, j). A
  /// product of pairs wants them `transposed`, so that adjacent threads read adjacent words.
  Func stage_keys(bool transposed) { return stage(work_.k, work_.k_scales, dim_, transposed); }
  Func stage_values(bool transposed) {
    return stage(work_.v, work_.v_scales, value_dim_, transposed);
  }

  /// Computes an element for each pair. Each call gives a thread the same pairs.
  void compute_pairs(const Func& f, const Memory& to);
  /// Computes a product, whose extents are at most `columns` and exactly `rows`.
  void multiply(const Func& f, const dsl::Reduction& sum, const Memory& to, const Width& columns,
                int rows);
  /// Computes `f`, which is `rescale` times `to` plus a product over the tile's pairs. `to` has a
  /// row for each of what the block keeps. A repair leaves out the pairs that are `hidden_`.
  void accumulate(const Func& f, const dsl::Product& product, const Memory& to,
                  const Width& columns, const Func& rescale = {});
  Expr repairs() { return ATTNC_ATTEND(b_.values(), repairs) != 0; }
  /// Fills `hidden_` from the logits in `scores_`.
  void note_hidden();
  Width all_keys() const { return {s_.keys, s_.keys, s_.keys}; }

  /// Leaves the logits in `scores_`. `before` runs first in each step that is taken.
  void score(const std::function<void(const dsl::Attention::Step&)>& before = {});
  /// Gives each row a maximum and a sum over no keys.
  void start_softmax();
  /// Takes `scores_` from logits to weights, and updates the maximum and the sum.
  Memory softmax();
  /// Leaves `scores_` after dropout in `to`, which may be the same memory.
  void drop(const Memory& to);

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  const dsl::Spec& spec_;
  PlainSchedule s_;
  BlockBuilder b_;
  std::vector<dsl::ParamValue> params_;
  Work work_;
  Width dim_, value_dim_;
  dsl::BlockOptions options_;
  dsl::Attention a_;
  Memory max_ = b_.shared(s_.rows);
  Memory sum_ = b_.shared(s_.rows);
  Memory scores_ = b_.shared(s_.keys, s_.rows);
  Memory hidden_ = b_.shared(s_.keys, s_.rows, Halide::Int(32));
  // NOLINTEND(misc-non-private-member-variables-in-classes)

 private:
  Width width_of(int known, const Expr& argument);
  dsl::BlockOptions padded_options() const;
  Func stage(const View& tensor, const View& scales, const Width& width, bool transposed);

  Keeps keeps_;
  int widest_ = std::max(dim_.most, value_dim_.most);
  Memory columns_ = b_.shared(s_.keys, widest_);
  Memory rows_ = b_.shared_with(columns_, widest_, s_.keys);
};

}  // namespace attnc::compiler::cuda
