#include "runtime/cpu/backward/worker.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>

#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

float* take_tile(Arena& arena, const Selection& selection) {
  return arena.take<float>(selection.largest(&abi::Blocking::tile_rows), abi::kScoreStride);
}

template <class T>
T* take_for_params(Arena& arena, const Selection& selection) {
  const bool needed = selection.backend.kernels->backward.site_count > 0;
  return arena.take<T>(needed ? selection.largest(&abi::Blocking::tile_rows) : 0,
                       abi::kScoreStride);
}

}  // namespace

BackwardWorker::BackwardWorker(Arena& arena, const Selection& selection, int64_t max_rows,
                               int64_t max_keys, const Job* job)
    : Scorer(arena, selection, max_rows, job ? &job->problem : nullptr),
      products_(*selection.backward),
      job_(job),
      d_queries_(arena, max_rows, selection.backend.padded(selection.signature.dim)),
      normaliser_(arena, max_rows, 1),
      outputs_(arena, selection.backend, Staged::kRows, max_rows, selection.signature.value_dim),
      d_outputs_(arena, selection.backend, Staged::kRows, max_rows, selection.signature.value_dim),
      query_operand_(arena, selection.backend, max_rows, selection.signature.dim),
      d_output_operand_(arena, selection.backend, max_rows, selection.signature.value_dim),
      interleaved_tile_(arena, selection.backend, Staged::kInterleaved,
                        products_.arithmetic == Arithmetic::f32
                            ? 0
                            : selection.largest(&abi::Blocking::tile_rows),
                        abi::kMaxKeyBlock),
      delta_(arena.take<float>(max_rows)),
      d_sinks_(arena.take<float>(max_rows)),
      kept_weights_(take_tile(arena, selection)),
      d_logits_(take_tile(arena, selection)),
      derivatives_(take_tile(arena, selection)),
      key_rows_(arena.take<const void*>(abi::kMaxKeyBlock)),
      divisors_(arena.take<float>(abi::kMaxKeyBlock)),
      // A narrow forward pass had other scores, whose log-sum-exp would not normalise these.
      recomputes_(selection.signature.query_type != ATTNC_F32 ||
                  selection.prefill->arithmetic != Arithmetic::f32),
      saved_(arena, recomputes_ ? max_rows : 0, max_keys, products_.blocking.key_block),
      inputs_(take_for_params<float>(arena, selection)),
      terms_(take_for_params<float>(arena, selection)),
      offsets_(take_for_params<int32_t>(arena, selection)),
      d_params_(arena, kernels_.backward.site_count > 0, job ? &job->d_params : nullptr) {
  if (job && job->d_params.is_wanted() && kernels_.backward.site_count > 0) spec_inputs_ = inputs_;
  careful_ = job && job->careful;
}

void BackwardWorker::run(const Relay::Leg& leg) {
  const attnc_gradient_args& wanted = job_->gradients;
  const Signature& signature = selection_.signature;
  const int64_t keys = leg.sequence.kv_length;
  if (leg.is_first) {
    std::fill_n(leg.sums.d_keys, keys * d_queries_.stride, 0.0f);
    std::fill_n(leg.sums.d_values, keys * selection_.backend.padded(signature.value_dim), 0.0f);
  }
  const int64_t group = problem_->extents.group();
  rows.count = 0;
  if (!leg.rows.empty()) {
    rows.assign(*problem_, leg.sequence, {leg.kv_head * group, (leg.kv_head + 1) * group},
                leg.rows);
    prepare_rows();
    const int64_t block = products_.blocking.key_block;
    const bool all_saved = recomputes_ && !careful_ && !has_derivative() && saved_.has_all();
    saved_.rewind();
    for_each_tile({0, keys}, all_saved ? KeyBlock::kQueryGradient : KeyBlock::kBackward, nullptr,
                  [&](const Tile& tile) {
                    leg.enter(Range{0, keys}.piece(tile.keys.begin / block, block));
                    propagate(tile, leg.sums);
                  });
    d_params_.flush();
    if (is_present(wanted.d_q)) {
      if (is_spoilt(d_queries_)) job_->spoilt = true;
      std::fill_n(d_queries_.sum, rows.count, query_factor_ == 0 ? 0 : 1 / query_factor_);
      d_queries_.normalize(kernels_, locate(wanted.d_q).rows, wanted.d_q.dtype, rows.count,
                           signature.dim);
    }
  }
  leg.catch_up();
  add_what_misses_the_keys();
  if (!leg.is_last) return;
  write_keys(leg, wanted.d_k, leg.sums.d_keys, 1 / query_factors(products_.arithmetic).in_scales);
  write_keys(leg, wanted.d_v, leg.sums.d_values, 1);
}

void BackwardWorker::prepare_rows() {
  begin(products_.score, products_.blocking, products_.arithmetic);
  load(query_operand_, problem_->args.q, queries_, query_factors(arithmetic_).in_words);
  d_outputs_.load(arithmetic_, locate(job_->gradients.d_out));
  load(d_output_operand_, job_->gradients.d_out, d_outputs_, 1);

  recomputes_ ? recompute_results() : use_stored_results();
  for (int64_t r = 0; r < rows.count; ++r) {
    delta_[r] = d_lse_of(r);
    d_sinks_[r] = sink_of(r);
  }
  call(kernels_.backward.row_gradients,
       {{normaliser_.max, normaliser_.sum, i32(rows.count), headroom_},
        normaliser_.values,
        delta_,
        d_sinks_,
        recomputes_ ? 0 : 1});
  d_queries_.clear(rows.count);
}

// In f32, rows are their own interleaving.
void BackwardWorker::load(RowOperand& operand, const attnc_tensor& tensor, const Staged& as_rows,
                          float factor) {
  operand.staged = &as_rows;
  if (arithmetic_ == Arithmetic::f32 && !careful_) return;
  const StoredRows stored = locate(tensor);
  operand.interleaved.load(arithmetic_,
                           careful_ ? operand.quarantine.sift(stored, 0, factor) : stored, factor);
  operand.staged = &operand.interleaved;
}

float BackwardWorker::d_lse_of(int64_t row) const {
  return is_present(job_->gradients.d_lse) ? rows.scalar(job_->gradients.d_lse, row) : 0;
}

float BackwardWorker::sink_of(int64_t row) const {
  return problem_->args.sinks ? problem_->args.sinks[rows.heads[row]] : -INFINITY;
}

void BackwardWorker::use_stored_results() {
  const auto lse_of = [&](int64_t r) { return rows.scalar(problem_->args.lse, r); };
  normaliser_.set_logits(kernels_, rows.count, headroom_, lse_of);
  // Rounding a log-sum-exp above this moves its weights by over 4e-6. A row that a mask of -1e9
  // covers would even lose its log(keys). Such rows are summed again.
  constexpr float kLargestExact = 128;
  bool exact = true;
  for (int64_t r = 0; r < rows.count; ++r)
    exact = exact && (normaliser_.sum[r] == 0 || std::abs(normaliser_.max[r]) <= kLargestExact);
  if (!exact) find_max_and_sum(normaliser_, KeyBlock::kLogits);

  const int64_t width = selection_.signature.value_dim;
  float* const means = normaliser_.values;
  outputs_.load(Arithmetic::f32, locate(problem_->args.out));
  call(kernels_.backward.delta, {outputs_.words(), d_outputs_.words(), means, i32(rows.count),
                                 i32(ceil_div(width, kernels_.lanes))});
  // A row whose sink has all the weight gives zeros, so its d_out has no effect, even if NaN.
  for (int64_t r = 0; problem_->args.sinks && r < rows.count; ++r) {
    if (!std::isfinite(means[r]) && lse_of(r) == sink_of(r) &&
        are_finite(static_cast<const float*>(outputs_.from(r).staged), width))
      means[r] = 0;
  }
}

// dP - D cancels whatever the values have in common, and would leave the rounding of a 16-bit
// output. An offset that the keys share then multiplies that error. So D is summed over the keys.
void BackwardWorker::recompute_results() {
  std::fill_n(delta_, rows.count, 0.0f);
  reset(normaliser_, true);
  saved_.rewind();
  const SavedTiles::Slot scratch = {scores_, d_logits_, nullptr};
  for_each_tile({0, rows.sequence.kv_length}, KeyBlock::kLogits, nullptr, [&](const Tile& tile) {
    const SavedTiles::Slot slot =
        has_derivative() ? scratch : saved_.next(tile.rows.size()).value_or(scratch);
    scores_ = slot.weights;
    d_logits_ = slot.terms;
    score(tile);
    softmax(tile, normaliser_);
    find_d_logits(tile, apply_dropout(tile));
    if (careful_) hidden_.clear(d_logits_);
    call(kernels_.backward.running_delta,
         {d_logits_, rescale_, normaliser_.values + tile.rows.begin, i32(tile.rows.size()),
          vectors_of(tile)});
    if (slot.max) std::copy_n(normaliser_.max + tile.rows.begin, tile.rows.size(), slot.max);
  });
  scores_ = scratch.weights;
  d_logits_ = scratch.terms;
}

float* BackwardWorker::apply_dropout(const Tile& tile) {
  if (problem_->args.dropout == 0) return scores_;
  drop(tile, kept_weights_);
  return kept_weights_;
}

void BackwardWorker::find_d_logits(const Tile& tile, const float* kept) {
  call(products_.d_logits, {.d_output = d_outputs_.from(tile.rows.begin).staged,
                            .values = block_.values.in_strips(tile.keys.begin).staged,
                            .ahead = share_of_lookahead(tile, selection_.signature.value_dim),
                            .weights = scores_,
                            .kept_weights = kept,
                            .delta = delta_ + tile.rows.begin,
                            .d_logits = d_logits_,
                            .rows = i32(tile.rows.size()),
                            .vectors = vectors_of(tile),
                            .dim = i32(selection_.signature.value_dim)});
}

bool BackwardWorker::has_derivative() const {
  return (steps_.taken & kernels_.backward.steps_with_derivatives) != 0;
}

float* BackwardWorker::find_weights_and_d_logits(const Tile& tile) {
  const int32_t count = i32(tile.rows.size());
  const float* const peak = normaliser_.max + tile.rows.begin;
  const float* const share = normaliser_.sum + tile.rows.begin;
  if (const auto slot = has_derivative() ? std::nullopt : saved_.next(count)) {
    if (careful_) score(tile);
    call(kernels_.backward.restore,
         {slot->weights, slot->terms, slot->max, peak, share, delta_ + tile.rows.begin, scores_,
          d_logits_, count, vectors_of(tile), headroom_});
    return apply_dropout(tile);
  }
  score(tile, has_derivative() ? derivatives_ : nullptr);
  call(kernels_.backward.recompute_weights[arithmetic_],
       {scores_, peak, share, count, vectors_of(tile)});
  float* const kept = apply_dropout(tile);
  find_d_logits(tile, kept);
  return kept;
}

void BackwardWorker::add_transposed(abi::Kernel<abi::AccumulateArgs> product, const Tile& tile,
                                    const float* weights, const RowOperand& item_rows, float* total,
                                    int64_t width) {
  if (careful_) item_rows.quarantine.add(weights, hidden_, total);
  if (arithmetic_ != Arithmetic::f32) {
    for (int64_t r = 0; r < tile.rows.size(); ++r) pointers_[r] = weights + (r * abi::kScoreStride);
    pad_pointers(tile.rows.size());
    interleaved_tile_.load(arithmetic_, {pointers_, ATTNC_F32, tile.rows.size(),
                                         selection_.backend.padded(tile.keys.size())});
    weights = interleaved_tile_.words();
  }
  call(product, {weights, item_rows.staged->from(tile.rows.begin).staged,
                 total + (tile.keys.begin * selection_.backend.padded(width)),
                 i32(tile.rows.size()), i32(tile.keys.size()), i32(width)});
}

void BackwardWorker::propagate(const Tile& tile, const KeySums& sums) {
  const attnc_gradient_args& wanted = job_->gradients;
  const int64_t first = tile.rows.begin;
  const int32_t count = i32(tile.rows.size());
  const int32_t keys = i32(tile.keys.size());
  const int32_t vectors = vectors_of(tile);
  const int32_t dim = i32(selection_.signature.dim);
  const int32_t value_dim = i32(selection_.signature.value_dim);

  float* const kept = find_weights_and_d_logits(tile);
  if (careful_) {
    hidden_.clear(kept);
    hidden_.clear(d_logits_);
  }
  // The queries' gradient would show this more cheaply.
  for (int64_t r = 0; !is_present(wanted.d_q) && r < count; ++r) {
    if (!are_finite(d_logits_ + (r * abi::kScoreStride), keys)) job_->spoilt = true;
  }
  if (is_present(wanted.d_v)) {
    add_transposed(products_.d_value, tile, kept, d_output_operand_, sums.d_values, value_dim);
  }
  if (is_present(wanted.d_mask) && wanted.d_mask.shape[kColumn] > 1) add_to_mask(tile);
  if (spec_inputs_) add_to_params(tile);
  if (has_derivative()) call(kernels_.backward.d_scores, {d_logits_, derivatives_, count, vectors});
  if (is_present(wanted.d_k)) {
    add_transposed(products_.d_key, tile, d_logits_, query_operand_, sums.d_keys, dim);
  }
  if (is_present(wanted.d_q)) {
    call(products_.d_query,
         {as_words(tile, d_logits_), block_.keys.interleaved(tile.keys.begin).staged,
          d_queries_.values + (first * d_queries_.stride), count, keys, dim});
    if (careful_) block_.quarantine.add(d_logits_, hidden_, d_queries_.values);
  }
}

void BackwardWorker::add_to_mask(const Tile& tile) {
  const float* d_logits = d_logits_;
  for (int64_t r = tile.rows.begin; r < tile.rows.end; ++r, d_logits += abi::kScoreStride) {
    float* const total = &rows.mask_element(job_->gradients.d_mask, r) + tile.keys.begin;
    std::transform(total, total + tile.keys.size(), d_logits, total, std::plus());
  }
}

void BackwardWorker::add_to_params(const Tile& tile) {
  const abi::BackwardSteps& steps = kernels_.backward;
  for (int32_t site = 0; site < steps.site_count; ++site) {
    const int64_t first = job_->d_params.first_element(steps.sites[site]);
    if (first == ParamGradients::kUnwanted) continue;
    call(steps.param_terms, {adjust_args(tile, tile.keys, 0), d_logits_, terms_, offsets_, site});
    for (int64_t at = 0; at < tile.rows.size() * abi::kScoreStride; at += abi::kScoreStride)
      d_params_.add(first, offsets_ + at, std::span(terms_ + at, tile.keys.size()));
  }
}

// The gradients of a row's logits sum to dL. The sink's leaves the rest for a mask that is the same
// for all keys.
void BackwardWorker::add_what_misses_the_keys() {
  const attnc_gradient_args& wanted = job_->gradients;
  const bool flat_mask = is_present(wanted.d_mask) && wanted.d_mask.shape[kColumn] == 1;
  for (int64_t r = 0; (wanted.d_sinks || flat_mask) && r < rows.count; ++r) {
    if (normaliser_.sum[r] == 0) continue;
    job_->d_sinks[(rows.sequence.index * problem_->extents.heads) + rows.heads[r]] += d_sinks_[r];
    if (flat_mask) rows.mask_element(wanted.d_mask, r) += d_lse_of(r) - d_sinks_[r];
  }
}

void BackwardWorker::write_keys(const Relay::Leg& leg, const attnc_tensor& tensor,
                                const float* sums, float divisor) {
  if (!is_present(tensor)) return;
  std::fill_n(divisors_, abi::kMaxKeyBlock, divisor);
  const Sequence& s = leg.sequence;
  const KeySource source(*problem_, s);
  const int32_t width = i32(tensor.shape[kColumn]);
  const int32_t stride = i32(selection_.backend.padded(width));
  Range{0, s.kv_length}.for_pieces(abi::kMaxKeyBlock, [&](Range keys) {
    // A row of queries or of d_out spoils all the keys of a tile, which begin on a whole vector.
    for (int64_t key = keys.begin; key < keys.end; key += kernels_.lanes) {
      if (!are_finite(sums + (key * stride), width)) job_->spoilt = true;
    }
    source.locate(source.rows_of(tensor), leg.kv_head, keys, key_rows_);
    call(kernels_.narrow[kernel_type(tensor.dtype)],
         {sums + (keys.begin * stride), divisors_, key_rows_, stride, i32(keys.size()), width});
  });
  const int32_t* const starts = problem_->args.kv_starts;
  zero_rows(tensor, s.kv_batch, leg.kv_head,
            {s.kv_start + s.kv_length, starts ? starts[s.index + 1] : tensor.shape[kRow]});
}

}  // namespace attnc::runtime
