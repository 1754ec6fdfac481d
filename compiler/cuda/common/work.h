// Which rows and keys a block of an attention kernel takes, and where they are. Both the Halide
// and the tensor-core kernels are built on this, so ragged batches and pages are written once.
#pragma once

#include <vector>

#include "compiler/cuda/common/values.h"
#include "dsl/algorithm/attention.h"

namespace attnc::compiler::cuda {

/// ATTNC_ATTEND(values, q.data) is that field of abi::cuda::AttendArgs.
#define ATTNC_ATTEND(values, member) ATTNC_FIELD(values, AttendArgs, member)

struct View {
  Expr at(const Expr& b, const Expr& h, const Expr& i) const {
    return advance(advance(advance(data, b, batch), h, head), i, row);
  }
  Expr is_present() const { return data != Halide::cast<uint64_t>(0); }

  Expr data, batch, head, row;
};

/// In these functions, `i` is a row of the tile and `k` is the position of a key. Rows and keys
/// past the end are clamped to the last one, so every address is safe to read.
class Work {
 public:
  Work(Values& values, const Expr& tile_rows);

  /// How many rows the tile has. A block with none must do nothing.
  const Expr& row_count() const { return row_count_; }
  const Expr& batch() const { return batch_; }
  Expr head(const Expr& i) const;
  Expr position(const Expr& i) const { return q_offset_ + query(i); }
  Expr band_begin(const Expr& i) const;
  Expr band_end(const Expr& i) const;

  /// The keys that this block processes: its split of those that its rows can see. `begin` is a
  /// multiple of `step`.
  struct Keys {
    Expr begin, end;
  };
  Keys keys(int step) const;
  Expr has_key(const Expr& k) const { return k < kv_length_; }

  Expr row_address(const View& tensor, const Expr& i) const;
  Expr key_address(const View& tensor, const Expr& k) const;
  /// Whether TMA gives those `count` keys, then their row, head and batch in a tensor map.
  std::vector<Expr> key_box(const View& tensor, const Expr& first, int count) const;
  /// Returns where a split stores a row's partial result: the values, the maximum and the sum.
  Expr partial_address(const Expr& split, const Expr& i) const;

  Expr slope(const Expr& i) const;
  Expr bias(const Expr& i, const Expr& k, const std::vector<dsl::DType>& types) const;

  /// Returns 0, or NaN if the caller's lengths, pages, slopes or sinks are invalid. The NaN then
  /// reaches every result of the row.
  Expr initial_sum(const Expr& i) const;
  dsl::Epilogue epilogue(const Expr& i, const Expr& max, const Expr& sum) const;

  /// Returns the algorithm's options for the `count` keys that start at `first`.
  dsl::BlockOptions options(const dsl::Spec& spec, const std::vector<dsl::ParamValue>& params,
                            const Expr& first, int count) const;
  /// Whether `step` can change the score of any of the `count` keys that start at `first`.
  Expr needs(abi::Step step, const Expr& first, int count) const;
  /// Bounds on the spec's mask over a tile. They are found without reading the mask's arrays.
  struct TileClass {
    Expr perhaps_visible, always_visible;
  };
  TileClass classify(const dsl::Spec& spec, const std::vector<dsl::ParamValue>& params,
                     const Expr& first, int count) const;

  View q, k, v, out, lse, mask, k_scales, v_scales;

 private:
  void locate(const Expr& tile_rows);
  Expr row(const Expr& i) const { return first_row_ + min(i, row_count_ - 1); }
  Expr query(const Expr& i) const { return quotient(row(i), group_); }
  Expr of_head(const Expr& list, const Expr& i, float absent) const;

  Values& values_;
  Expr group_, batch_, kv_head_, first_row_, row_count_;
  Expr q_start_, q_length_, kv_start_, kv_length_, q_offset_, sound_;
};

}  // namespace attnc::compiler::cuda
