// What both passes of attention share on tensor cores: the loads, the walk, and the steps from a
// product to its logits, which come from dsl::Attention.
#pragma once

#include "compiler/cuda/common/work.h"
#include "compiler/cuda/mlir/tile_builder.h"

namespace attnc::compiler::cuda {

/// A warp owns whole rows of a tile, so the scores of a block that keeps keys are transposed.
class TileScorer {
 public:
  using Tile = TileBuilder::Tile;
  using Tiles = TileBuilder::Tiles;

 protected:
  TileScorer(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head, dsl::DType type,
             const TileSchedule& schedule, size_t argument_bytes, Keeps keeps = Keeps::rows);

  Expr has_row() const { return t_.i < work_.row_count(); }
  Expr has_key() const { return work_.has_key(work_.first_key() + t_.i); }
  Tile load_rows(const View& tensor, int width);
  Tiles load_keys_and_values();

  /// Folds each visible tile into `initial`. `body` takes the state, and the tiles of `load`.
  Tiles walk(const Tiles& initial, const std::function<Tiles()>& load,
             const std::function<Tiles(const Tiles&, const Tiles&)>& body);

  /// Returns a tile of pairs: the dot product of each row of `of_rows` and each of `of_keys`.
  Tile pairs(Tile of_rows, Tile of_keys);
  Tile fill_pairs(const Expr& element);
  /// Takes {scores} to {logits}. A second tile is multiplied by each step's derivative, except the
  /// scale's, which is the same for all.
  Tiles adjust(Tiles scores);
  /// Returns exp(x - peak) / 2^headroom, with the part of the scale that no step has applied.
  Expr weight(const Expr& x, const Expr& peak, const Expr& headroom = 0.0f);
  /// Returns the largest of the logits in a row and of `prior`.
  Tile new_max(Tile prior, Tile logits);
  /// Returns a * prior + each row's sum.
  Tile new_sum(Tile rescale, Tile prior, Tile terms);
  /// Returns a row's true maximum, from that of its logits and its sum.
  Tile scaled_max(Tile max, Tile sum);
  /// With `dropped`, a dropped weight becomes that, and the others are not scaled.
  Tile drop(Tile weights, const Expr& dropped = {});
  Tile narrow(Tile tile) { return t_.map({tile}, Halide::cast(half_, t_.x)); }

  Compiled finish(bool keep_stages);

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  dsl::HeadShape head_;
  Halide::Type half_;
  TileSchedule s_;
  Keeps keeps_;
  bool has_boxes_;
  Values values_;
  std::vector<dsl::ParamValue> params_;
  Work work_;
  dsl::BlockOptions options_;
  dsl::Attention a_;
  TileBuilder t_;
  Expr row_, key_;  ///< The indices in a tile of pairs.
                    // NOLINTEND(misc-non-private-member-variables-in-classes)

 private:
  Tile map_in_panels(Tile scores, const Expr& condition, const Expr& after);
  Tile add_bias(Tile scores, const Expr& after);
};

/// Returns a Func of (j, i) that is `value` everywhere.
inline Func everywhere(const Expr& value) {
  return func_of([&](const Expr&, const Expr&) { return value; });
}

}  // namespace attnc::compiler::cuda
