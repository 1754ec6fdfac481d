#include "runtime/cpu/forward/worker.h"

#include "runtime/base/tensor.h"

namespace attnc::runtime {

ForwardWorker::ForwardWorker(Arena& arena, const Selection& selection, int64_t max_rows,
                             const Problem* problem)
    : Scorer(arena, selection, max_rows, problem),
      total(arena, max_rows, selection.backend.padded(selection.signature.value_dim)),
      part(arena, max_rows, total.stride),
      saved_weights_(
          arena.take<float>(selection.largest(&abi::Blocking::tile_rows), abi::kScoreStride)) {}

void ForwardWorker::begin(const abi::Products& products) {
  weighted_sum_ = products.weighted_sum;
  reading_ = selection_.is_decode(products) ? KeyBlock::kInPlace : KeyBlock::kForward;
  Scorer::begin(products.score, products.blocking, products.arithmetic,
                reading_ == KeyBlock::kInPlace);
}

void ForwardWorker::weights_of(const Tile& tile, const Partial& partial) {
  score(tile);
  softmax(tile, partial);
  if (problem_->args.dropout != 0) drop(tile, scores_);
}

void ForwardWorker::add_values(const Tile& tile, const Partial& partial) {
  if (careful_) std::copy_n(scores_, tile.rows.size() * abi::kScoreStride, saved_weights_);
  const abi::Operand values = reading_ == KeyBlock::kInPlace
                                  ? block_.values.in_place(tile.keys.begin)
                                  : block_.values.interleaved(tile.keys.begin);
  call(weighted_sum_, {.weights = as_words(tile, scores_, values.scales),
                       .weight_scales = weight_scales_,
                       .values = values,
                       .ahead = share_of_lookahead(tile, selection_.signature.value_dim),
                       .rescale = rescale_,
                       .output = partial.values + (tile.rows.begin * partial.stride),
                       .rows = i32(tile.rows.size()),
                       .keys = i32(tile.keys.size()),
                       .dim = i32(selection_.signature.value_dim),
                       .scratch = decode_scratch_});
  if (careful_) block_.quarantine.add(saved_weights_, hidden_, partial.values);
}

// Care changes no bit of a tile whose values are finite, so the item's other rows do not feel it.
void ForwardWorker::fold(Range keys, const Partial& partial, bool first, const Item& next) {
  do {
    reset(partial, first);
    for_each_tile(keys, reading_, &next, [&](const Tile& tile) {
      weights_of(tile, partial);
      add_values(tile, partial);
    });
    careful_ = !careful_ && is_spoilt(partial);
  } while (careful_);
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
