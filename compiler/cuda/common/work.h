// Which rows and keys a block of an attention kernel takes, and where they are. Both the Halide
// and the tensor-core kernels are built on this, so ragged batches and pages are written once.
#pragma once

#include <vector>

#include "compiler/cuda/common/values.h"
#include "dsl/algorithm/attention.h"
#include "dsl/scalar/interval.h"

namespace attnc::compiler::cuda {

/// ATTNC_ATTEND(values, q.data) is that field of abi::cuda::AttendArgs.
#define ATTNC_ATTEND(values, member) ATTNC_FIELD(values, AttendArgs, member)

/// The types of a dense mask.
inline constexpr std::array kMaskTypes = {dsl::DType::f32, dsl::DType::f16, dsl::DType::bf16,
                                          dsl::DType::boolean};

/// What a block keeps. Its loop walks the tiles of the other.
enum class Keeps : uint8_t { rows, keys };

/// In these functions, `i` is a row of the tile and `k` is the position of a key. Rows and keys
/// past the end are clamped to the last one, so every address is safe to read.
class Work {
 public:
  Work(Values& values, const Expr& tile_rows, Expr tile_keys, Keeps keeps = Keeps::rows);

  /// A block that is not active must do nothing.
  const Expr& is_active() const { return is_active_; }
  /// Whether the block takes a part, and so stores a partial result.
  const Expr& takes_part() const { return takes_part_; }
  /// Whether the block's tile has rows, and parts that `merge` must join.
  Expr is_split() const { return has_rows() && splits_ > 1; }
  const Expr& splits() const { return splits_; }
  const Expr& row_count() const { return row_count_; }
  const Expr& first_key() const { return first_key_; }
  Expr head(const Expr& i) const;
  /// The index by which masks and specs know a row's head.
  Expr head_name(const Expr& i) const { return name_of_head(head(i)); }
  Expr position(const Expr& i) const { return q_offset_ + query(i); }
  Expr band_begin(const Expr& i) const;
  Expr band_end(const Expr& i) const;

  /// The block's loop. It covers its split of the keys that its rows can see, or the rows that can
  /// see its keys. `index` is the first of a tile.
  struct Walk {
    Expr index, begin, end;
  };
  Walk walk() const;
  Expr has_key(const Expr& k) const { return k < kv_length_; }

  Expr row_address(const View& tensor, const Expr& i) const;
  Expr key_address(const View& tensor, const Expr& k) const;
  /// Whether TMA gives the tile's keys, then their row, head and batch in a tensor map.
  std::vector<Expr> key_box(const View& tensor) const;
  /// The place of a pair in a tensor that is indexed as the mask is.
  Expr pair_address(const View& tensor, const Expr& stride, const Expr& i, const Expr& k) const;
  Expr record_address(const View& records, const Expr& i) const;
  Expr mask_tile_address(const Expr& k) const;
  /// Returns where the block stores a row's partial result: the values, the maximum and the sum.
  Expr partial_address(const Expr& i) const { return part_address(values_.block_x(), i); }
  /// Returns where one split of the block's tile has stored it.
  Expr partial_address(const Expr& split, const Expr& i) const;

  Expr slope(const Expr& i) const;
  Expr sink(const Expr& i) const;
  Expr bias(const Expr& i, const Expr& k, std::span<const dsl::DType> types) const;
  /// Whether `paired_bias` may read the current tile.
  Expr has_paired_bias() const;
  /// Returns the bias of the tile's key `j`, from a load that an even key shares with the next.
  Expr paired_bias(const Expr& i, const Expr& j, dsl::DType type) const;

  /// Returns 0, or NaN if the caller's lengths, pages, slopes or sinks are invalid. The NaN then
  /// reaches every result of the row.
  Expr initial_sum(const Expr& i) const;
  dsl::Epilogue epilogue(const Expr& i, const Expr& max, const Expr& sum) const;

  dsl::BlockOptions options(const dsl::Spec& spec,
                            const std::vector<dsl::ParamValue>& params) const;
  Expr drops() const;
  /// Defines the rows' streams too.
  dsl::Dropout dropout(const Expr& seed) const;

  /// These are bounds over the tile. They do not read the arrays of a spec's mask.
  Expr is_visible(const dsl::BlockOptions& options) const;
  /// Whether `step` can change any score.
  Expr needs(abi::Step step, const dsl::BlockOptions& options) const;

  View q, k, v, out, lse, mask, k_scales, v_scales;

 private:
  struct Tiling {
    Expr tiles, owners;
    size_t first_field;  ///< Of the Sequence.
  };

  void keep_rows(const Tiling& rows);
  void keep_keys();
  /// Finds the key head of a block, if each has `count` blocks, and returns its place among those.
  Expr find_head(const Expr& block, const Expr& count);
  /// Finds a tile's sequence, and returns the tile's index there.
  Expr locate(const Tiling& tiling, const Expr& tile);
  Expr has_rows() const { return first_row_ >= 0 && row_count_ > 0; }
  Expr part_address(const Expr& part, const Expr& i) const;
  Expr first_tile(const Tiling& tiling) const;
  Expr entry(size_t offset, const Expr& otherwise) const;
  dsl::MaskBounds bound_mask(const dsl::BlockOptions& options) const;
  Expr mask_flag(size_t offset) const;
  Expr within_keys(const Expr& key) const;
  Expr name_of_head(const Expr& head) const;
  Expr row(const Expr& i) const { return first_row_ + min(i, row_count_ - 1); }
  Expr query(const Expr& i) const;
  Expr of_head(const Expr& list, const Expr& i, float absent) const;

  Values& values_;
  Keeps keeps_;
  Expr tile_rows_, tile_keys_;
  Expr group_, batch_, kv_head_, first_row_, row_count_, first_key_, row_tile_, is_active_;
  Expr takes_part_, splits_, split_, first_part_;
  Expr q_start_, q_length_, kv_start_, kv_length_, q_offset_, sound_;
};

}  // namespace attnc::compiler::cuda
