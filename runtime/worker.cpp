#include "runtime/worker.h"

#include <cmath>
#include <utility>

#include "runtime/tensor.h"

namespace attnc::runtime {

Worker::Worker(Arena& arena, const Selection& selection, int64_t max_rows, const Problem* problem)
    : rows(arena, max_rows),
      total(arena, max_rows, selection.backend.padded(selection.signature.value_dim)),
      part(arena, max_rows, total.stride),
      selection_(selection),
      kernels_(*selection.backend.kernels),
      problem_(problem),
      block_(arena, selection),
      lookahead_(arena,
                 2 * (max_rows + selection.largest(&abi::Blocking::key_block)) *
                     ceil_div(std::max(selection.signature.dim, selection.signature.value_dim) * 4,
                              Lookahead::kChunk)),
      visibility_(arena, selection, problem, rows),
      query_stride_(selection.backend.padded(selection.signature.dim)),
      // The extra vector keeps the rows of a tile from falling into a few cache sets.
      score_stride_(selection.largest(&abi::Blocking::key_block) + kernels_.lanes),
      pointers_(arena.take<const void*>(max_rows)),
      queries_(arena.take<float>(max_rows, query_stride_)),
      scores_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows), score_stride_)),
      rescale_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows))),
      spare_(arena.take<float>(selection.largest(&abi::Blocking::tile_rows))) {}

void Worker::begin(const abi::Products& products) {
  const attnc_attention_args& args = problem_->args;
  const Sequence& sequence = rows.sequence;
  products_ = &products;
  headroom_ = headroom_for(sequence.kv_length + 1);
  source_ = {problem_, sequence, rows.head_range.begin / problem_->extents.group()};

  // The scale goes where it cannot overflow: into the queries if it shrinks, or else the scores.
  const bool shrinks = std::abs(problem_->scale) <= 1;
  steps_ = (shrinks ? 0 : abi::kScale) | (args.softcap != 0 ? abi::kSoftcap : 0) |
           (selection_.backend.library->has_score ? abi::kScore : 0) |
           (args.alibi_slopes ? abi::kAlibi : 0);
  rows.locate(args.q, sequence.q_batch, sequence.q_start, pointers_);
  call(kernels_.widen[kernel_type(args.q.dtype)], {.rows = pointers_,
                                                   .tile = queries_,
                                                   .factor = shrinks ? problem_->scale : 1,
                                                   .stride = i32(query_stride_),
                                                   .count = i32(rows.count),
                                                   .width = i32(selection_.signature.dim)});
}

void Worker::reset(const Partial& partial, bool first) const {
  partial.clear(rows.count);
  const float* const sinks = problem_->args.sinks;
  for (int64_t r = 0; first && sinks && r < rows.count; ++r) {
    partial.set_logit(r, sinks[rows.heads[r]], headroom_);
  }
}

template <class Visit>
void Worker::for_each_tile(Range keys, Visit visit) {
  const abi::Blocking& blocking = products_->blocking;
  keys = keys & rows.seen_by_any(rows.all());
  if (keys.empty()) return;
  keys.begin = round_down(keys.begin, kernels_.lanes);
  keys.for_pieces(blocking.key_block, [&](Range block) {
    if (visibility_.glance(rows.all(), block) == abi::kHidden) return;
    bool entered = false;
    rows.all().for_pieces(blocking.tile_rows, [&](Range tall) {
      const abi::Visibility seen = visibility_.glance(tall, block);
      if (seen == abi::kHidden) return;
      // Where an edge crosses the block, lower tiles follow it more closely.
      tall.for_pieces(seen == abi::kMixed ? blocking.edge_rows : blocking.tile_rows,
                      [&](Range low) {
                        const Tile tile = visibility_.trim(low, block);
                        if (tile.keys.empty()) return;
                        if (!std::exchange(entered, true)) enter(block, keys);
                        visit(tile);
                      });
    });
  });
}

void Worker::enter(Range block, Range keys) {
  const attnc_attention_args& args = problem_->args;
  const int64_t distance = products_->blocking.lookahead;
  const bool in_place = selection_.is_decode(*products_);
  block_.load(source_, block, in_place);
  lookahead_.clear();
  tile_pairs_ = static_cast<float>(rows.count * block.size());
  if (distance == 0 || selection_.signature.value_dim == 0) return;

  // The order in which rows will be read, less those that were announced with the last block.
  const Range next = keys & Range{block.end, block.end + distance};
  if (in_place) {
    source_.announce(args.k, {block.begin + distance, block.end}, lookahead_);
    source_.announce(args.v, block, lookahead_);
    source_.announce(args.k, {block.end, block.end + distance}, lookahead_);
    for (const attnc_tensor* scales : {&args.k_scales, &args.v_scales}) {
      source_.announce(*scales, {block.end + block.size(), block.end + (2 * block.size())},
                       lookahead_);
    }
  } else if (!next.empty()) {
    source_.announce(args.k, next, lookahead_);
    source_.announce(args.v, next, lookahead_);
  } else {
    announce(args.out, {rows.sequence,
                        rows.head_range,
                        {rows.queries[0] * rows.head_range.size(),
                         (rows.queries[rows.count - 1] + 1) * rows.head_range.size()}});
    if (next_) announce(*next_);
  }
}

void Worker::announce(const attnc_tensor& tensor, const Item& item) {
  const Range queries = {item.rows.begin / item.heads.size(),
                         ceil_div(item.rows.end, item.heads.size())};
  for (int64_t head = item.heads.begin; head < item.heads.end; ++head) {
    lookahead_.add(
        row_of(tensor, item.sequence.q_batch, head, item.sequence.q_start + queries.begin),
        queries.size(), tensor.strides[kRow] * element_size(tensor.dtype), row_bytes(tensor));
  }
}

void Worker::announce(const Item& item) {
  const attnc_attention_args& args = problem_->args;
  const Sequence& s = item.sequence;
  announce(args.q, item);
  const int64_t first = problem_->band(s, s.q_offset + (item.rows.begin / item.heads.size())).begin;
  const Range keys = {first, first + products_->blocking.key_block};
  const KeySource source = {problem_, s, item.heads.begin / item.heads.size()};
  source.announce(args.k, keys, lookahead_);
  source.announce(args.v, keys, lookahead_);
}

abi::Lookahead Worker::share_of_lookahead(const Tile& tile) {
  return lookahead_.take(static_cast<float>(tile.rows.size() * tile.keys.size()) /
                         (2 * tile_pairs_));
}

void Worker::fold(Range keys, const Partial& partial, const Item* next) {
  next_ = next;
  for_each_tile(keys, [&](const Tile& tile) {
    score(tile);
    softmax(tile, partial);
    weigh(tile, partial);
  });
}

void Worker::score(const Tile& tile) {
  const int64_t first = tile.rows.begin;
  call(products_->score, {.queries = queries_ + (first * query_stride_),
                          .keys = block_.keys(tile.keys.begin),
                          .ahead = share_of_lookahead(tile),
                          .scores = scores_,
                          .stride = i32(score_stride_),
                          .rows = i32(tile.rows.size()),
                          .vectors = vectors_of(tile),
                          .dim = i32(selection_.signature.dim)});
  if ((steps_ | tile.steps) == 0) return;
  call(kernels_.adjust, {.scores = scores_,
                         .positions = rows.positions + first,
                         .heads = rows.heads + first,
                         .band_begins = rows.band_begins + first,
                         .band_ends = rows.band_ends + first,
                         .slopes = rows.slopes + first,
                         .bias = tile.bias,
                         .params = problem_->params(*selection_.backend.library),
                         .scale = problem_->scale,
                         .softcap = problem_->args.softcap,
                         .steps = steps_ | tile.steps,
                         .stride = i32(score_stride_),
                         .bias_stride = tile.bias_stride,
                         .rows = i32(tile.rows.size()),
                         .vectors = vectors_of(tile),
                         .batch = i32(rows.sequence.index),
                         .first_key = i32(tile.keys.begin)});
}

void Worker::softmax(const Tile& tile, const Partial& partial) {
  call(kernels_.softmax, {.scores = scores_,
                          .max = partial.max + tile.rows.begin,
                          .sum = partial.sum + tile.rows.begin,
                          .rescale = rescale_,
                          .spare = spare_,
                          .stride = i32(score_stride_),
                          .rows = i32(tile.rows.size()),
                          .vectors = vectors_of(tile),
                          .headroom = headroom_});
}

void Worker::weigh(const Tile& tile, const Partial& partial) {
  call(products_->weigh, {.weights = scores_,
                          .values = block_.values(tile.keys.begin),
                          .ahead = share_of_lookahead(tile),
                          .rescale = rescale_,
                          .output = partial.values + (tile.rows.begin * partial.stride),
                          .stride = i32(score_stride_),
                          .rows = i32(tile.rows.size()),
                          .keys = i32(tile.keys.size()),
                          .dim = i32(selection_.signature.value_dim)});
}

void Worker::finish(const Partial& partial) {
  const attnc_attention_args& args = problem_->args;
  const Sequence& sequence = rows.sequence;
  rows.locate(args.out, sequence.q_batch, sequence.q_start, pointers_);
  partial.normalize(kernels_, pointers_, args.out.dtype, rows.count,
                    selection_.signature.value_dim);
  if (!is_present(args.lse)) return;
  for (int64_t r = 0; r < rows.count; ++r) {
    scalar_of(args.lse, sequence.q_batch, rows.heads[r], sequence.q_start + rows.queries[r]) =
        partial.log_sum_exp(r, headroom_);
  }
}

// The first pass finds each row's maximum and sum. Against that maximum, the second pass makes
// every block's weights comparable, and needs only to divide them by that sum.
void Worker::write_weights(const void* const* out, attnc_dtype type) {
  const Range keys = {0, rows.sequence.kv_length};
  reset(total, true);
  for_each_tile(keys, [&](const Tile& tile) {
    score(tile);
    softmax(tile, total);
  });
  reset(part, false);
  std::copy_n(total.max, rows.count, part.max);
  for_each_tile(keys, [&](const Tile& tile) {
    score(tile);
    softmax(tile, part);
    for (int64_t r = 0; r < tile.rows.size(); ++r) {
      pointers_[r] = static_cast<const std::byte*>(out[tile.rows.begin + r]) +
                     (tile.keys.begin * element_size(type));
    }
    call(kernels_.narrow[kernel_type(type)], {.tile = scores_,
                                              .divisors = total.sum + tile.rows.begin,
                                              .rows = pointers_,
                                              .stride = i32(score_stride_),
                                              .count = i32(tile.rows.size()),
                                              .width = i32(tile.keys.size())});
  });
}

}  // namespace attnc::runtime
