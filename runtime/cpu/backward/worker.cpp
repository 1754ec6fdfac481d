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

}  // namespace

BackwardWorker::BackwardWorker(Arena& arena, const Selection& selection, int64_t max_rows,
                               const Job* job)
    : Scorer(arena, selection, max_rows, job ? &job->problem : nullptr),
      products_(*selection.backward),
      job_(job),
      d_queries_(arena, max_rows, selection.backend.padded(selection.signature.dim)),
      normaliser_(arena, max_rows, 1),
      output_stride_(abi::odd_lines(selection.signature.value_dim)),
      outputs_(arena.take<float>(max_rows, output_stride_)),
      d_outputs_(arena.take<float>(max_rows, output_stride_)),
      delta_(arena.take<float>(max_rows)),
      kept_weights_(take_tile(arena, selection)),
      d_logits_(take_tile(arena, selection)),
      derivatives_(take_tile(arena, selection)),
      key_rows_(arena.take<const void*>(abi::kMaxKeyBlock)),
      ones_(arena.take<float>(abi::kMaxKeyBlock)) {
  if (ones_) std::fill_n(ones_, abi::kMaxKeyBlock, 1.0f);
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
    for_each_tile({0, keys}, nullptr, [&](const Tile& tile) {
      leg.enter(Range{0, keys}.piece(tile.keys.begin / block, block));
      propagate(tile, leg.sums);
    });
    if (is_present(wanted.d_q)) {
      std::fill_n(d_queries_.sum, rows.count, query_factor_ == 0 ? 0 : 1 / query_factor_);
      d_queries_.normalize(kernels_, locate(wanted.d_q), wanted.d_q.dtype, rows.count,
                           signature.dim);
    }
  }
  leg.catch_up();
  add_what_misses_the_keys();
  if (!leg.is_last) return;
  write_keys(leg, wanted.d_k, leg.sums.d_keys);
  write_keys(leg, wanted.d_v, leg.sums.d_values);
}

void BackwardWorker::prepare_rows() {
  begin(products_.score, products_.blocking);
  stage(job_->gradients.d_out, d_outputs_);
  problem_->args.out.dtype == ATTNC_F32 ? use_stored_results() : recompute_results();
  for (int64_t r = 0; r < rows.count; ++r) {
    if (normaliser_.sum[r] == 0) delta_[r] = 0;
  }
  d_queries_.clear(rows.count);
}

float BackwardWorker::d_lse_of(int64_t row) const {
  return is_present(job_->gradients.d_lse) ? rows.scalar(job_->gradients.d_lse, row) : 0;
}

void BackwardWorker::use_stored_results() {
  stage(problem_->args.out, outputs_);
  for (int64_t r = 0; r < rows.count; ++r) delta_[r] = d_lse_of(r);
  call(kernels_.backward.delta, {outputs_, d_outputs_, delta_, i32(rows.count),
                                 i32(ceil_div(selection_.signature.value_dim, kernels_.lanes))});

  // Rounding a log-sum-exp above this moves its weights by over 4e-6. A row that a mask of -1e9
  // covers would even lose its log(keys). Such rows are summed again.
  constexpr float kLargestExact = 128;
  bool exact = true;
  for (int64_t r = 0; r < rows.count; ++r) {
    const float lse = rows.scalar(problem_->args.lse, r);
    normaliser_.set_logit(r, lse, 0);
    exact = exact && (normaliser_.sum[r] == 0 || std::abs(lse) <= kLargestExact);
  }
  if (exact) return;
  find_max_and_sum(normaliser_);
  invert_sums();
}

// dP - D cancels whatever the values have in common, and would leave the rounding of a 16-bit
// output. An offset that the keys share then multiplies that error. So D is summed over the keys.
void BackwardWorker::recompute_results() {
  std::fill_n(delta_, rows.count, 0.0f);
  reset(normaliser_, true);
  for_each_tile({0, rows.sequence.kv_length}, nullptr, [&](const Tile& tile) {
    score(tile);
    softmax(tile, normaliser_);
    find_d_logits(tile, apply_dropout(tile));
    call(kernels_.backward.running_delta,
         {d_logits_, rescale_, normaliser_.values + tile.rows.begin, i32(tile.rows.size()),
          vectors_of(tile)});
  });
  for (int64_t r = 0; r < rows.count; ++r)
    delta_[r] = (normaliser_.values[r] / normaliser_.sum[r]) - d_lse_of(r);
  invert_sums();
}

void BackwardWorker::invert_sums() {
  for (float& sum : std::span(normaliser_.sum, rows.count))
    sum = sum == 0 ? 0 : 1 / std::ldexp(sum, headroom_);
}

float* BackwardWorker::apply_dropout(const Tile& tile) {
  if (problem_->args.dropout == 0) return scores_;
  drop(tile, kept_weights_);
  return kept_weights_;
}

void BackwardWorker::find_d_logits(const Tile& tile, const float* kept) {
  call(products_.d_logits, {.d_output = d_outputs_ + (tile.rows.begin * output_stride_),
                            .values = block_.values.in_strips(tile.keys.begin).staged,
                            .ahead = share_of_lookahead(tile),
                            .weights = scores_,
                            .kept_weights = kept,
                            .delta = delta_ + tile.rows.begin,
                            .d_logits = d_logits_,
                            .rows = i32(tile.rows.size()),
                            .vectors = vectors_of(tile),
                            .dim = i32(selection_.signature.value_dim)});
}

void BackwardWorker::propagate(const Tile& tile, const KeySums& sums) {
  const attnc_gradient_args& wanted = job_->gradients;
  const int64_t first = tile.rows.begin;
  const int32_t count = i32(tile.rows.size());
  const int32_t keys = i32(tile.keys.size());
  const int32_t vectors = vectors_of(tile);
  const int32_t dim = i32(selection_.signature.dim);
  const int32_t value_dim = i32(selection_.signature.value_dim);
  const float* const d_outputs = d_outputs_ + (first * output_stride_);

  const bool has_derivative = (steps_.taken & kernels_.backward.steps_with_derivatives) != 0;
  score(tile, has_derivative ? derivatives_ : nullptr);
  call(kernels_.backward.recompute_weights,
       {scores_, normaliser_.max + first, normaliser_.sum + first, count, vectors});
  const float* const kept = apply_dropout(tile);
  if (is_present(wanted.d_v)) {
    float* const total = sums.d_values + (tile.keys.begin * selection_.backend.padded(value_dim));
    call(products_.d_value, {kept, d_outputs, total, count, keys, value_dim});
  }

  find_d_logits(tile, kept);
  if (is_present(wanted.d_mask) && wanted.d_mask.shape[kColumn] > 1) add_to_mask(tile);
  if (has_derivative) call(kernels_.backward.d_scores, {d_logits_, derivatives_, count, vectors});
  if (is_present(wanted.d_k)) {
    call(products_.d_key, {d_logits_, queries_ + (first * query_stride_),
                           sums.d_keys + (tile.keys.begin * d_queries_.stride), count, keys, dim});
  }
  if (is_present(wanted.d_q)) {
    call(products_.d_query, {d_logits_, block_.keys.in_rows(tile.keys.begin).staged,
                             d_queries_.values + (first * d_queries_.stride), count, keys, dim});
  }
}

void BackwardWorker::add_to_mask(const Tile& tile) {
  const float* d_logits = d_logits_;
  for (int64_t r = tile.rows.begin; r < tile.rows.end; ++r, d_logits += abi::kScoreStride) {
    float* const total = &rows.mask_element(job_->gradients.d_mask, r) + tile.keys.begin;
    std::transform(total, total + tile.keys.size(), d_logits, total, std::plus());
  }
}

// A sink is a key without a value, so its gradient is -P D. The gradients of a row's logits sum to
// dL, which leaves the rest for a mask that is the same for all keys.
void BackwardWorker::add_what_misses_the_keys() {
  const attnc_gradient_args& wanted = job_->gradients;
  const float* const sinks = problem_->args.sinks;
  const bool flat_mask = is_present(wanted.d_mask) && wanted.d_mask.shape[kColumn] == 1;
  for (int64_t r = 0; (wanted.d_sinks || flat_mask) && r < rows.count; ++r) {
    if (normaliser_.sum[r] == 0) continue;
    const int64_t head = rows.heads[r];
    const float weight =
        sinks ? std::exp(sinks[head] - normaliser_.max[r]) * normaliser_.sum[r] : 0;
    const float d_sink = -weight * delta_[r];
    job_->d_sinks[(rows.sequence.index * problem_->extents.heads) + head] += d_sink;
    if (flat_mask) rows.mask_element(wanted.d_mask, r) += d_lse_of(r) - d_sink;
  }
}

void BackwardWorker::write_keys(const Relay::Leg& leg, const attnc_tensor& tensor,
                                const float* sums) {
  if (!is_present(tensor)) return;
  const Sequence& s = leg.sequence;
  const KeySource source = {problem_, s, leg.kv_head};
  const int32_t width = i32(tensor.shape[kColumn]);
  const int32_t stride = i32(selection_.backend.padded(width));
  Range{0, s.kv_length}.for_pieces(abi::kMaxKeyBlock, [&](Range keys) {
    source.locate(tensor, keys, key_rows_);
    call(kernels_.narrow[kernel_type(tensor.dtype)],
         {sums + (keys.begin * stride), ones_, key_rows_, stride, i32(keys.size()), width});
  });
  const int32_t* const starts = problem_->args.kv_starts;
  zero_rows(tensor, s.kv_batch, leg.kv_head,
            {s.kv_start + s.kv_length, starts ? starts[s.index + 1] : tensor.shape[kRow]});
}

}  // namespace attnc::runtime
