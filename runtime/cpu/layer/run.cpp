#include "runtime/cpu/layer/run.h"

#include <algorithm>

namespace attnc::runtime {

Arithmetic permitted_for(const Backend& backend, const LayerShape& shape, attnc_dtype input) {
  return backend.permitted(input == ATTNC_BF16 && shape.is_all_bf16());
}

Run::Run(Arena& arena, const Backend& backend, const LayerShape& shape,
         const attnc_layer_args& args, GrowingCache* cache)
    : backend(backend),
      shape(shape),
      args(args),
      cache(cache),
      batch{args.batch, args.length, args.starts},
      tokens(token_count(args)),
      executor(make_executor()),
      type(activation_type(args)),
      permitted(permitted_for(backend, shape, type)),
      activations(take_activations(
          arena, tokens, std::max({shape.d_model, shape.heads * shape.value_dim, shape.q_rank}))),
      scratch_size_(static_cast<int64_t>(size_of<Scratch>(backend, shape))),
      scratch_(arena.take<std::byte>(executor.threads, scratch_size_)),
      reach_(arena.take<int64_t>(args.batch)) {}

Executor Run::make_executor() {
  Executor own = backend.executor;
  if (args.threads != 0) own.threads = checked_threads(args.threads);
  const auto should_stop = [](void* context) {
    const Run& run = *static_cast<const Run*>(context);
    const attnc_interrupt& callers = run.backend.executor.interrupt;
    return run.cache->can_abandon() ? callers.should_stop(callers.context) : 0;
  };
  if (cache && own.interrupt.should_stop) own.interrupt = {should_stop, this};
  return own;
}

// Any division of the tokens into sequences must fit.
Plan Run::plan(attnc_dtype cache_type, int64_t dim, int64_t value_dim,
               const HeadMap::Bundle& bundle, int64_t uncached_keys) const {
  const int64_t keys = cache ? std::min(cache->capacity() + tokens, kMaxExtent) : uncached_keys;
  return {Selection(backend, {ATTNC_F32, cache_type, dim, value_dim}).in(permitted),
          {args.batch, bundle.heads.size(), bundle.kv_heads.size(), tokens, keys},
          executor};
}

void Run::check(const Plan& plan, const Problem& problem) const {
  problem.check_contents(*backend.library);
  if (args.statistics && !statistics_plan_)
    statistics_plan_.emplace(plan.selection(), executor, problem);
}

void Run::attend(const Plan& plan, const Problem& problem, void* workspace) const {
  plan.run(problem, workspace);
  if (statistics && statistics_plan_) statistics_plan_->run(problem, *statistics);
}

Activations Run::take_activations(Arena& arena, int64_t rows, int64_t widest) const {
  const bool converts = type != ATTNC_F32 || Linear::may_round(backend, permitted);
  return {arena, backend, executor, rows, converts ? widest : 0};
}

void Run::project(const Linear& linear, const Activations& converter,
                  const Activations::Stored& input, RowView<float> output) const {
  const Arithmetic arithmetic = linear.fastest(permitted);
  linear.apply(arithmetic, converter.as_words(input, arithmetic), output, converter.tokens(),
               executor);
}

void Run::prepare(const Rotary& rotary) const {
  for (int64_t b = 0; b < args.batch; ++b) {
    const Range rows = batch.of(b);
    const int64_t before = cache ? cache->first_new(b) : 0;
    reach_[b] = before + rows.size();
    if (!rotary.depends_on_length() || rows.empty()) continue;
    if (args.positions)
      reach_[b] = *std::max_element(args.positions + rows.begin, args.positions + rows.end) + 1L;
    if (!cache) continue;
    // Turning the cached keys again would not do, since earlier layers made them by the old
    // factors.
    const bool is_long = rotary.is_long(reach_[b]);
    require(before == 0 || cache->has_long_keys(b).value_or(rotary.is_long(before)) == is_long,
            "batch entry {} now takes LongRoPE's {} factors, but its cached keys have the others; "
            "truncate it to 0, and run all of its tokens in one call",
            b, is_long ? "long" : "short");
    cache->has_long_keys(b) = is_long;
  }
}

void Run::aim(const Rotary& rotary, const Token& token) const {
  rotary.aim(token.angles, args.positions ? args.positions[token.row] : token.index,
             reach_[token.b]);
}

}  // namespace attnc::runtime
