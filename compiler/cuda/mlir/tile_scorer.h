// What both passes of attention share on tensor cores: the loads, the walk, and the steps from a
// product to its weights, which are cut from dsl::Attention.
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
  /// Whether each pair has its own. The scale's is the same for all.
  static bool has_own_derivative(const dsl::Attention::Step& step) {
    return step.derivative.defined() && step.kind != abi::kScale;
  }
  /// Takes {scores} to {logits}. A second tile is multiplied by those derivatives. Where
  /// `may_be_rough` is given and holds, a soft cap takes the hardware's tanh.
  Tiles adjust(Tiles scores, const Expr& may_be_rough = {});
  /// Computes `f`, a Func of a row or of a pair, from tiles that hold the Funcs which it reads. The
  /// result has the first one's shape.
  Tile compute(const Func& f, const std::vector<std::pair<Func, Tile>>& inputs);
  /// Returns each row's reduction of `terms`, which `tile` holds.
  Tile reduce(const dsl::Reduction& reduction, const Func& terms, Tile tile);

  struct Softmax {
    Tile max, sum, rescale, weights;
  };
  /// Adds a tile of logits to `prior`, which begins with the rows' maximum and sum.
  Softmax softmax(const Tiles& prior, Tile logits, const Expr& headroom = 0);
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
  dsl::BlockOptions with_fast_math(dsl::BlockOptions options);
  Tile change(const Expr& condition, Tile scores, const Expr& after);
  Tile map_in_panels(Tile scores, const Expr& condition, const Expr& after);
  Expr rough_softcap();
  Tile add_bias(Tile scores, const Expr& after);
};

}  // namespace attnc::compiler::cuda
