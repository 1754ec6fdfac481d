#include "runtime/cpu/forward/worker.h"

#include "runtime/base/tensor.h"

namespace attnc::runtime {

ForwardWorker::ForwardWorker(Arena& arena, const Selection& selection, int64_t max_rows,
                             const Problem* problem)
    : Scorer(arena, selection, max_rows, problem),
      total(arena, max_rows, selection.backend.padded(selection.signature.value_dim)),
      part(arena, max_rows, total.stride),
      saved_weights_(arena.take<float>(abi::kFewRows, abi::kScoreStride)),
      budgets_(arena, selection.backend, max_rows),
      kept_(arena, selection),
      scored_(arena, max_rows),
      anchors_(arena, max_rows, 0),
      searches_(arena.take<Search>(max_rows)) {}

void ForwardWorker::begin(const abi::Products& products) {
  const Schedule schedule = selection_.schedule_of(products);
  const abi::Products& values =
      schedule == Schedule::kDecode ? *selection_.decode_values : products;
  weighted_sum_ = values.weighted_sum;
  has_same_streams_ = values.blocking.streams == products.blocking.streams;
  abi::Blocking blocking = selection_.blocking_of(products, *problem_, rows.sequence);
  if (schedule == Schedule::kDecode && streams_from_cache()) blocking.prefetch = 0;
  Scorer::begin(products.score, blocking, products.arithmetic, schedule);
}

// From L3, the CPU's own prefetcher keeps up with unbroken rows, and ours only crowds L1. From
// memory it is a third slower than ours. Neither changes a bit of the result.
bool ForwardWorker::streams_from_cache() {
  constexpr int64_t kKeysWorthAsking = 128;
  const Range band = problem_->band(rows.sequence);
  if (band.size() < kKeysWorthAsking || problem_->args.page_table || problem_->has_indices() ||
      selection_.signature.value_dim == 0 || !problem_->has_dense_rows() ||
      problem_->omits_values(rows.sequence))
    return false;
  if (!is_cached_) {
    // A larger call is only partly cached, whatever its first head shows.
    constexpr double kMostCachedBytes = 12 << 20;
    const double keys =
        static_cast<double>(band.size()) *
        static_cast<double>(problem_->extents.sequences * problem_->extents.kv_heads);
    const auto each =
        static_cast<double>(row_bytes(problem_->args.k) + row_bytes(problem_->args.v));
    is_cached_ = keys * each <= kMostCachedBytes &&
                 KeySource(*problem_, rows.sequence).seems_cached(rows.key_heads.begin, band);
  }
  return *is_cached_;
}

abi::Lookahead ForwardWorker::lookahead_for_values(const Tile& tile) {
  return has_same_streams_ ? share_of_lookahead(tile, selection_.signature.value_dim)
                           : abi::Lookahead{};
}

void ForwardWorker::weights_of(const Tile& tile, const Partial& partial) {
  score(tile);
  softmax(tile, partial);
  if (problem_->args.dropout != 0) drop(tile, scores_);
}

void ForwardWorker::add_values(const Tile& tile, const Partial& partial) {
  // Only decode's product may overwrite its weights.
  const bool saves = careful_ && schedule_ == Schedule::kDecode;
  if (saves) std::copy_n(scores_, tile.rows.size() * abi::kScoreStride, saved_weights_);
  const KeyBlock::Side& values = block_.values;
  const int64_t first = tile.keys.begin;
  const bool is_staged = schedule_ == Schedule::kStaged;
  call(weighted_sum_, {.weights = as_words(tile, scores_, values.interleaved(first).scales),
                       .weight_scales = weight_scales_,
                       .values = is_staged ? values.interleaved(first) : values.in_place(first),
                       .ahead = lookahead_for_values(tile),
                       .rescale = rescale_,
                       .output = partial.values + (tile.rows.begin * partial.stride),
                       .rows = i32(tile.rows.size()),
                       .keys = i32(tile.keys.size()),
                       .dim = i32(selection_.signature.value_dim),
                       .scratch = decode_scratch_});
  if (careful_) block_.quarantine.add(saves ? saved_weights_ : scores_, hidden_, partial.values);
}

// Care changes no bit of a tile whose values are finite, so the item's other rows do not feel it.
void ForwardWorker::fold(Range keys, const Partial& partial, bool first, const Item& next) {
  do {
    reset(partial, first);
    // The short schedule reads no key beside its tiles, so only a step can hide one.
    bool may_hide = !is_short() || steps_.taken != 0;
    if (problem_->omits_values(rows.sequence)) {
      fold_omitting(keys, partial, next);
    } else {
      for_each_tile(keys, KeyBlock::kForward, &next, [&](const Tile& tile) {
        may_hide |= tile.steps != 0;
        weights_of(tile, partial);
        add_values(tile, partial);
      });
    }
    careful_ = !careful_ && may_hide && is_spoilt(partial);
  } while (careful_);
}

void ForwardWorker::take_run(int64_t items, const Item& next) {
  look_ahead_to(next, items);
  for (int64_t n = 0; n < items; ++n) {
    if (n > 0) next_group();
    fold({0, rows.sequence.kv_length}, total, true, next);
    finish(total);
  }
}

void ForwardWorker::finish(const Partial& partial) {
  const attnc_attention_args& args = problem_->args;
  partial.normalize(kernels_, locate(args.out).rows, args.out.dtype, rows.count,
                    selection_.signature.value_dim, problem_->output_limit());
  if (!is_present(args.lse)) return;
  const float* const lses = partial.take_log_sum_exps(kernels_, rows.count, headroom_);
  for (int64_t r = 0; r < rows.count; ++r) rows.scalar(args.lse, r) = lses[r];
}

void ForwardWorker::write_weights(const void* const* out, attnc_dtype type) {
  sweep_weights([&](const Tile& tile, const float* weights) {
    for (int64_t r = 0; r < tile.rows.size(); ++r) {
      pointers_[r] = static_cast<const std::byte*>(out[tile.rows.begin + r]) +
                     (tile.keys.begin * element_size(type));
    }
    call(kernels_.narrow[kernel_type(type)], {.tile = weights,
                                              .divisors = total.sum + tile.rows.begin,
                                              .rows = pointers_,
                                              .stride = abi::kScoreStride,
                                              .count = i32(tile.rows.size()),
                                              .width = i32(tile.keys.size())});
  });
}

}  // namespace attnc::runtime
