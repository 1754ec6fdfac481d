#include "compiler/cuda/mlir/tile_scorer.h"

#include <numbers>

namespace attnc::compiler::cuda {
namespace {

constexpr float kLog2E = std::numbers::log2e_v<float>;

/// This is accurate to 6e-7, and takes a third of the instructions and registers of dsl::tanh_of.
Expr fast_tanh_of_ratio(const Expr& score, const Expr& unit) {
  const Expr x = fast_divide(score, unit);
  const Expr square = x * x;
  const Expr series =
      (square * ((square * ((square * (-17.0f / 315)) + (2.0f / 15))) - (1.0f / 3))) + 1.0f;
  return select(abs(x) < 0.25f, x * series,
                1.0f - fast_divide(2.0f, fast_exp2(x * (2 * kLog2E)) + 1.0f));
}

}  // namespace

#define ARG(member) ATTNC_ATTEND(values_, member)

using Tile = TileBuilder::Tile;
using Tiles = TileBuilder::Tiles;

TileScorer::TileScorer(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                       dsl::DType type, const TileSchedule& schedule, size_t argument_bytes,
                       Keeps keeps)
    : head_(head),
      half_(half_type(type)),
      s_(schedule),
      keeps_(keeps),
      has_boxes_(symbol.instructions.family == Family::sm90),
      values_(argument_bytes),
      params_(values_.read_params(spec.params)),
      work_(values_, s_.rows, s_.keys, keeps),
      options_(with_fast_math(work_.options(spec, params_))),
      a_(options_),
      t_(symbol, values_, s_.warps, work_.is_active(), has_boxes_ ? 2 : 0),
      row_(keeps == Keeps::rows ? t_.i : t_.j),
      key_(keeps == Keeps::rows ? t_.j : t_.i) {
  Scalars& scalars = t_.scalars();
  scalars.given(a_.position, func_of([&](const Expr& i) { return work_.position(i); }));
  scalars.given(a_.head, func_of([&](const Expr& i) { return work_.head_name(i); }));
  scalars.given(a_.slope, func_of([&](const Expr& i) { return work_.slope(i); }));
  scalars.given(a_.band_begin, func_of([&](const Expr& i) { return work_.band_begin(i); }));
  scalars.given(a_.band_end, func_of([&](const Expr& i) { return work_.band_end(i); }));
}

// The exponential also applies the part of the scale that no step has. Subtracting before scaling
// costs an instruction, but keeps the largest weight exact for any score.
dsl::BlockOptions TileScorer::with_fast_math(dsl::BlockOptions options) {
  options.math = {
      [this](const Expr& x, const Expr& peak, const Expr& headroom, int /*degree*/) {
        const Expr power = (x - peak) * ARG(temperature_in_bits);
        return fast_exp2(Halide::Internal::is_const_zero(headroom) ? power : power - headroom);
      },
      fast_tanh_of_ratio};
  return options;
}

Tile TileScorer::load_rows(const View& tensor, int width) {
  return t_.load(s_.rows, width, half_, work_.row_address(tensor, t_.i), has_row());
}

Tiles TileScorer::load_keys_and_values() {
  const auto load = [&](int map, const View& tensor, int width) {
    return t_.load(s_.keys, width, half_, work_.key_address(tensor, work_.first_key() + t_.i),
                   has_key(), map, has_boxes_ ? work_.key_box(tensor) : std::vector<Expr>());
  };
  return {load(0, work_.k, head_.dim), load(1, work_.v, head_.value_dim)};
}

Tiles TileScorer::walk(const Tiles& initial, const std::function<Tiles()>& load,
                       const std::function<Tiles(const Tiles&, const Tiles&)>& body) {
  const auto [index, begin, end] = work_.walk();
  const int step = keeps_ == Keeps::rows ? s_.keys : s_.rows;
  return t_.loop(index, begin, end, step, s_.stages, initial, [&](const Tiles& prior) {
    const Tiles loaded = load();
    return t_.when(work_.is_visible(options_), prior, [&] { return body(prior, loaded); });
  });
}

Tile TileScorer::fill_pairs(const Expr& element) {
  return keeps_ == Keeps::rows ? t_.fill(s_.rows, s_.keys, element)
                               : t_.fill(s_.keys, s_.rows, element);
}

Tile TileScorer::pairs(Tile of_rows, Tile of_keys) {
  if (keeps_ == Keeps::keys) std::swap(of_rows, of_keys);
  return t_.dot(of_rows, of_keys, fill_pairs(0.0f), true);
}

// Each step is behind a branch that the whole block takes or skips, so an unused one is free.
Tiles TileScorer::adjust(Tiles scores) {
  // Products of f16 cannot overflow.
  if (half_.is_bfloat()) scores[0] = t_.map({scores[0]}, dsl::at_least(t_.x, dsl::kLowest));
  for (const dsl::Attention::Step& step : a_.steps) {
    t_.scalars().given(step.before, t_.x);
    const Expr needed = work_.needs(step.kind, options_);
    const Expr after = step.after(key_, row_);
    if (step.kind == abi::kAlibi) {
      scores[0] = map_in_panels(scores[0], needed, after);
    } else if (scores.size() > 1 && has_own_derivative(step)) {
      const Func derivative;
      derivative(a_.j, a_.i) = step.derivative;
      scores = t_.when(needed, scores, [&]() -> Tiles {
        return {t_.map({scores[0]}, after), t_.map(scores, t_.y * derivative(key_, row_))};
      });
    } else {
      scores[0] = t_.change(needed, scores[0], [&] {
        return step.kind == abi::kBias ? add_bias(scores[0], after) : t_.map({scores[0]}, after);
      });
    }
  }
  return scores;
}

Tile TileScorer::add_bias(Tile scores, const Expr& after) {
  work_.mask.batch = t_.pin(ATTNC_VIEW(values_, AttendArgs, mask).batch);
  for (const dsl::DType type : kMaskTypes) {
    t_.scalars().given(a_.bias, func_of([&](const Expr& j, const Expr& i) {
                         return work_.bias(i, work_.first_key() + j, std::array{type});
                       }));
    scores = map_in_panels(scores, ARG(mask_type) == static_cast<int>(type), after);
  }
  return scores;
}

// The costliest steps take a branch for each panel, or ptxas would interleave all and spill. A
// panel without keys can be skipped, since the band hides it.
Tile TileScorer::map_in_panels(Tile scores, const Expr& condition, const Expr& after) {
  for (int first = 0; first < tile::columns_of(scores); first += tile::kPanelColumns) {
    const bool may_skip = first > 0 && keeps_ == Keeps::rows;
    scores =
        t_.change(may_skip ? condition && work_.has_key(work_.first_key() + first) : condition,
                  scores, [&] { return t_.map_panel(scores, first / tile::kPanelColumns, after); });
  }
  return scores;
}

Tile TileScorer::compute(const Func& f, const std::vector<std::pair<Func, Tile>>& inputs) {
  const std::array elements = {t_.x, t_.y, t_.z};
  Tiles tiles;
  for (const auto& [input, tile] : inputs) {
    t_.scalars().given(input, elements.at(tiles.size()));
    tiles.push_back(tile);
  }
  return t_.map(tiles, f.dimensions() == 1 ? f(row_) : f(key_, row_));
}

Tile TileScorer::reduce(const dsl::Reduction& reduction, const Func& terms, Tile tile) {
  t_.scalars().given(reduction.total, t_.x);
  t_.scalars().given(terms, t_.y);
  return t_.reduce(tile, reduction.total.update_value());
}

TileScorer::Softmax TileScorer::softmax(const Tiles& prior, Tile logits, const Expr& headroom) {
  const dsl::Attention a({.headroom = headroom, .math = options_.math});
  const Tile block_max = reduce(a.block_max, a.logits, logits);
  const Tile max = compute(a.result.max, {{a.prior.max, prior[0]}, {a.block_max.total, block_max}});
  const Tile weights = compute(a.weights, {{a.logits, logits}, {a.result.max, max}});
  const Tile rescale = compute(a.rescale, {{a.prior.max, prior[0]}, {a.result.max, max}});
  const Tile block_sum = reduce(a.block_sum, a.weights, weights);
  const Tile sum =
      compute(a.result.sum,
              {{a.rescale, rescale}, {a.prior.sum, prior[1]}, {a.block_sum.total, block_sum}});
  return {max, sum, rescale, weights};
}

Tile TileScorer::scaled_max(Tile max, Tile sum) {
  return t_.map({max, sum}, select(t_.y == 0.0f, dsl::kLowest, t_.x * ARG(temperature)));
}

Tile TileScorer::drop(Tile weights, const Expr& dropped) {
  return t_.change(work_.drops(), weights, [&] {
    const dsl::Dropout dropout = work_.dropout(t_.pin(ARG(dropout_seed)));
    const Expr kept = dropout(func_of([&](const Expr&, const Expr&) { return t_.x; }))(key_, row_);
    return map_in_panels(weights, dsl::always(),
                         dropped.defined() ? select(kept == 0.0f, dropped, t_.x) : kept);
  });
}

Compiled TileScorer::finish(bool keep_stages) { return t_.finish(s_.rows, s_.keys, keep_stages); }

#undef ARG

}  // namespace attnc::compiler::cuda
