// The backward pass on tensor cores. Its elementwise steps are dsl::Gradient's.
//
// A tile adds to the gradients of both its rows and its keys, and atomic sums would change the bits
// from run to run. So one kernel keeps rows and another keeps keys, and each computes the tile.
#include "compiler/cuda/common/gradient_work.h"
#include "compiler/cuda/mlir/tile_scorer.h"

namespace attnc::compiler::cuda {
namespace {

#define ARG(member) ATTNC_ATTEND(values_, member)

class TileGradient : TileScorer {
 public:
  TileGradient(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head, dsl::DType type,
               Pass pass)
      : TileScorer(symbol, spec, head, type, default_gradient(head, pass),
                   sizeof(abi::cuda::GradientArgs), keeps_rows(pass) ? Keeps::rows : Keeps::keys),
        pass_(pass) {
    for (const auto& [input, field] : GradientWork::inputs_of(g_))
      t_.scalars().given(input, func_of([&](const Expr& i) { return gradients_.read(field, i); }));
  }

  Compiled build(bool keep_stages) {
    if (pass_ == Pass::rows) {
      d_rows();
    } else if (pass_ == Pass::queries) {
      d_queries();
    } else {
      d_keys();
    }
    return finish(keep_stages);
  }

 private:
  Tiles load_queries_and_d_out() {
    return {load_rows(work_.q, head_.dim), load_rows(gradients_.d_out, head_.value_dim)};
  }

  /// Sums the softmax and D over the keys, because a rounded output is too coarse to give D.
  void d_rows() {
    const dsl::RunningDelta d(s_.keys);
    for (const Func& f : {g_.weights, g_.delta}) t_.scalars().given(f, Expr(0.0f));
    const Tiles rows = load_queries_and_d_out();
    const Tiles empty = {t_.fill(s_.rows, 1, dsl::kLowest),
                         t_.fill(s_.rows, 1, work_.initial_sum(t_.i)), t_.fill(s_.rows, 1, 0.0f)};
    const Tiles total = walk(
        empty, [&] { return load_keys_and_values(); },
        [&](const Tiles& prior, const Tiles& cache) -> Tiles {
          const Softmax s = softmax(prior, adjust({pairs(rows[0], cache[0])})[0]);
          const Tile terms = compute(g_.d_logits, {{g_.kept_weights, drop(s.weights)},
                                                   {g_.d_kept.total, pairs(rows[1], cache[1])}});
          const Tile block = reduce(d.block, d.terms, terms);
          return {s.max, s.sum,
                  compute(d.result,
                          {{d.rescale, s.rescale}, {d.prior, prior[2]}, {d.block.total, block}})};
        });
    t_.store(total[0], gradients_.address_of(GradientWork::kPeak, t_.i), has_row());
    const Tiles sums = {scaled_max(total[0], total[1]), total[1], total[2]};
    for (const auto& [field, value] : gradients_.record(t_.i, t_.x, t_.y, t_.z))
      t_.store(t_.map(sums, value), gradients_.address_of(field, t_.i), has_row());
  }

  struct Weights {
    Tile marked;  ///< A weight that is dropped is negative. Two tiles would not fit the registers.
    Tile derivative;
  };

  Expr kept(const Expr& marked) { return dsl::at_least(marked, 0.0f) * ARG(dropout_factor); }

  Weights recompute_weights(const Tiles& rows, const Tiles& cache) {
    const Tiles adjusted = adjust({pairs(rows[0], cache[0]), fill_pairs(1.0f)});
    t_.scalars().given(g_.logits,
                       options_.score.empty() ? t_.x : gradients_.logit_of_real_row(t_.x, row_));
    return {drop(t_.map({adjusted[0]}, g_.weights(key_, row_)), 0.0f - t_.x), adjusted[1]};
  }

  /// Goes back through the softmax and the steps. A derivative that has no sign can go into the
  /// weights, and leave its registers to dP'.
  Tile d_scores(const Weights& weights, const Tiles& rows, const Tiles& cache) {
    const auto chained = [&](Tile tile) {
      return t_.map({tile, weights.derivative}, dsl::chain(t_.x, t_.y));
    };
    bool rises = true;
    Expr needed = dsl::never();
    for (const dsl::Attention::Step& step : a_.steps) {
      if (!has_own_derivative(step)) continue;
      rises = rises && step.rises;
      needed = needed || work_.needs(step.kind, options_);
    }
    const Tile marked =
        rises ? t_.change(needed, weights.marked, [&] { return chained(weights.marked); })
              : weights.marked;
    t_.scalars().given(g_.weights, abs(t_.x));
    t_.scalars().given(g_.kept_weights, kept(t_.x));
    t_.scalars().given(g_.d_kept.total, t_.y);
    const Tile d_logits = t_.map({marked, pairs(rows[1], cache[1])}, g_.d_logits(key_, row_));
    return narrow(rises ? d_logits : chained(d_logits));
  }

  /// The scale is left out of dS, where it would only bring f16 nearer to underflow.
  Tile scaled(Tile sum) {
    const Expr scale = select(work_.needs(abi::kScale, options_), options_.argument_of(abi::kScale),
                              ARG(temperature));
    return t_.map({sum}, Halide::cast(half_, t_.x * values_.bind(scale)));
  }

  /// dQ = dS K.
  void d_queries() {
    const Tiles rows = load_queries_and_d_out();
    const Tile empty = t_.map(
        {t_.fill(s_.rows, head_.dim, 0.0f), t_.fill(s_.rows, 1, work_.initial_sum(t_.i))}, t_.y);
    const Tiles total = walk(
        {empty}, [&] { return load_keys_and_values(); },
        [&](const Tiles& prior, const Tiles& cache) -> Tiles {
          return {
              t_.dot(d_scores(recompute_weights(rows, cache), rows, cache), cache[0], prior[0])};
        });
    t_.store(scaled(total[0]), work_.row_address(gradients_.d_q, t_.i), has_row());
  }

  /// dK = dS^T Q, and dV = P'^T dO.
  void d_keys() {
    const bool of_keys = pass_ != Pass::values;
    const bool of_values = pass_ != Pass::keys;
    const Tiles cache = load_keys_and_values();
    Tiles empty;
    if (of_keys) empty.push_back(t_.fill(s_.keys, head_.dim, 0.0f));
    if (of_values) empty.push_back(t_.fill(s_.keys, head_.value_dim, 0.0f));
    const Tiles total = walk(
        empty, [&] { return load_queries_and_d_out(); },
        [&](Tiles sums, const Tiles& rows) {
          const Weights weights = recompute_weights(rows, cache);
          if (of_values)
            sums.back() = t_.dot(t_.map({weights.marked}, Halide::cast(half_, kept(t_.x))), rows[1],
                                 sums.back());
          if (of_keys) sums.front() = t_.dot(d_scores(weights, rows, cache), rows[0], sums.front());
          return sums;
        });
    const auto store = [&](Tile sum, const View& to) {
      t_.store(sum, work_.key_address(to, work_.first_key() + t_.i), has_key() && to.is_present());
    };
    if (of_keys) store(scaled(total.front()), gradients_.d_k);
    if (of_values) store(narrow(total.back()), gradients_.d_v);
  }

  Pass pass_;
  GradientWork gradients_{values_, work_};
  dsl::Gradient g_{{}, {}, options_.math};
};

#undef ARG

}  // namespace

Compiled tile_gradient(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                       dsl::DType type, Pass pass, bool keep_stages) {
  return TileGradient(symbol, spec, head, type, pass).build(keep_stages);
}

}  // namespace attnc::compiler::cuda
