#include "compiler/cuda/mlir/tile_scorer.h"

#include <algorithm>
#include <numbers>

namespace attnc::compiler::cuda {
namespace {

/// Returns tanh(x) to within 5e-6 of its value, from the power at which 2^power = exp(2x).
Expr fast_tanh(const Expr& power) {
  constexpr float kToX = std::numbers::ln2_v<float> / 2;
  // The general formula cancels near 0, where x - x^3 / 3 is enough.
  const Expr series = power * ((power * power * (kToX * kToX * kToX / -3)) + kToX);
  const Expr general = (fast_reciprocal(fast_exp2(power) + 1.0f) * -2.0f) + 1.0f;
  return select(abs(power) < 0.0625f / kToX, series, general);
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
      [this](const Expr& x, const Expr& /*cap*/) { return fast_tanh(x * ARG(cap_exponent)); }};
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
Tiles TileScorer::adjust(Tiles scores, const Expr& may_be_rough) {
  // Products of f16 cannot overflow.
  if (half_.is_bfloat()) scores[0] = t_.map({scores[0]}, dsl::at_least(t_.x, dsl::kLowest));
  for (const dsl::Attention::Step& step : a_.steps) {
    t_.scalars().given(step.before, t_.x);
    const Expr needed = work_.needs(step.kind, options_);
    const Expr after = step.after(key_, row_);
    if (step.kind == abi::kAlibi) {
      scores[0] = map_in_panels(scores[0], needed, after);
    } else if (step.kind == abi::kSoftcap && may_be_rough.defined()) {
      scores[0] = change(needed && may_be_rough, scores[0], rough_softcap());
      scores[0] = change(needed && !may_be_rough, scores[0], after);
    } else if (scores.size() > 1 && has_own_derivative(step)) {
      const Func derivative;
      derivative(a_.j, a_.i) = step.derivative;
      scores = t_.when(needed, scores, [&]() -> Tiles {
        return {t_.map({scores[0]}, after), t_.map(scores, t_.y * derivative(key_, row_))};
      });
    } else if (step.kind == abi::kBias) {
      scores[0] = t_.change(needed, scores[0], [&] { return add_bias(scores[0], after); });
    } else {
      scores[0] = change(needed, scores[0], after);
    }
  }
  return scores;
}

Tile TileScorer::change(const Expr& condition, Tile scores, const Expr& after) {
  return t_.change(condition, scores, [&] { return t_.map({scores}, after); });
}

Expr TileScorer::rough_softcap() {
  dsl::BlockOptions options = options_;
  options.math.tanh_of_ratio = [this](const Expr& x, const Expr& /*cap*/) {
    return rough_tanh(x * ARG(inverse_cap));
  };
  const dsl::Attention a(options);
  const auto step = std::ranges::find(a.steps, abi::kSoftcap, &dsl::Attention::Step::kind);
  t_.scalars().given(step->before, t_.x);
  return step->after(key_, row_);
}

// A thread holds two neighbouring columns of a tile, so it reads both of their biases at once.
Tile TileScorer::add_bias(Tile scores, const Expr& after) {
  work_.mask.batch = t_.pin(ATTNC_VIEW(values_, AttendArgs, mask).batch);
  const auto add = [&](bool in_pairs) {
    Tile sum = scores;
    for (const dsl::DType type : kMaskTypes) {
      t_.scalars().given(a_.bias, func_of([&](const Expr& j, const Expr& i) {
                           return in_pairs ? work_.paired_bias(i, j, type)
                                           : work_.bias(i, work_.first_key() + j, std::array{type});
                         }));
      const Expr is_type = ARG(mask_type) == static_cast<int>(type);
      // Only pairs that fit one register each can all be in flight at once.
      const bool at_once = in_pairs && type != dsl::DType::f32;
      sum = at_once ? change(is_type, sum, after) : map_in_panels(sum, is_type, after);
    }
    return sum;
  };
  if (keeps_ == Keeps::keys) return add(false);
  scores = t_.change(work_.has_paired_bias(), scores, [&] { return add(true); });
  return t_.change(!work_.has_paired_bias(), scores, [&] { return add(false); });
}

// The costliest steps take a branch for each panel, or ptxas would interleave all and spill. Where
// the sums leave few registers, a branch takes half a panel. Columns without keys can be skipped,
// since the band hides them.
Tile TileScorer::map_in_panels(Tile scores, const Expr& condition, const Expr& after) {
  constexpr int kHalf = tile::kPanelColumns / 2;
  const int columns = tile::columns_of(scores);
  const bool in_halves = keeps_ == Keeps::rows && columns > kHalf && accumulators(s_, head_) > 128;
  for (int first = 0; first < columns; first += in_halves ? kHalf : tile::kPanelColumns) {
    const bool may_skip = first > 0 && keeps_ == Keeps::rows;
    const Expr element = in_halves ? select((t_.j & -kHalf) == first, after, t_.x) : after;
    scores = t_.change(may_skip ? condition && work_.has_key(work_.first_key() + first) : condition,
                       scores,
                       [&] { return t_.map_panel(scores, first / tile::kPanelColumns, element); });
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
