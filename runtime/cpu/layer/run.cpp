#include "runtime/cpu/layer/run.h"

#include <algorithm>

namespace attnc::runtime {

Arithmetic permitted_for(const Backend& backend, const LayerShape& shape, attnc_dtype input) {
  return backend.permitted(input == ATTNC_BF16 && shape.is_all_bf16());
}

Run::Run(Arena& arena, const Backend& backend, const LayerShape& shape, const Padding& padding,
         GrowingCache* cache)
    : backend(backend),
      shape(shape),
      args(padding.args()),
      cache(cache),
      batch(padding.queries()),
      sources(padding.sources()),
      apart(shape.kind == LayerShape::Kind::cross || (args.padding && !args.skip_padding)),
      tokens(token_count(args)),
      executor(make_executor()),
      type(activation_type(args)),
      permitted(permitted_for(backend, shape, type)),
      activations(take_activations(
          arena, tokens, std::max({shape.d_model, shape.heads * shape.value_dim, shape.q_rank}))),
      source_rows_(padding.source_rows()),
      source_activations_(
          take_activations(arena, apart ? sources.count() : 0, shape.source_width())),
      scratch_size_(static_cast<int64_t>(size_of<Scratch>(backend, shape))),
      scratch_(arena.take<std::byte>(executor.threads, scratch_size_)),
      reach_(arena.take<int64_t>(args.batch)),
      q_offsets_(arena.take<int32_t>(args.batch)) {}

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

void Run::leave_out_padding(attnc_attention_args& call) const {
  if (!args.padding) return;
  call.kv_starts = sources.starts;
  for (attnc_tensor* t : {&call.k, &call.v}) {
    t->shape[kBatch] = 1;
    t->shape[kRow] = sources.count();
  }
}

Problem Run::problem(attnc_attention_args call, Range heads) const {
  // The last real query lines up with the last key.
  if (apart && batch.padding) {
    for (int64_t b = 0; b < args.batch; ++b) {
      const int64_t keys = call.kv_lengths ? call.kv_lengths[b] : sources.of(b).size();
      q_offsets_[b] = i32(keys + batch.after(b) - batch.length);
    }
    call.q_offsets = q_offsets_;
  }
  Problem problem = shape.problem(call, heads);
  if (call.page_table) problem.start_pages_at(cache->first_pages());
  return problem;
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
  const bool converts =
      type != ATTNC_F32 || Linear::offered(*backend.kernels, permitted) != Arithmetic::f32;
  return {arena, backend, executor, rows, converts ? widest : 0};
}

void Run::project(const Linear& linear, const Activations& converter,
                  const Activations::Stored& input, RowView<float> output, Range outputs) const {
  const Arithmetic arithmetic = linear.fastest(permitted);
  linear.apply(arithmetic, converter.as_words(input, linear.rounding(arithmetic)), output,
               converter.tokens(), executor, outputs);
}

void Run::project_sources(const Linear& linear, RowView<float> output, Range outputs) const {
  const int64_t width = shape.source_width();
  project(linear, apart ? source_activations_ : activations, {source_rows_, type, width, width},
          output, outputs);
}

void Run::check_angles(const attnc_tensor& table, std::string_view name, int64_t pairs) const {
  const bool ragged = args.starts && !args.padding;
  check_input(
      table, name, ATTNC_F32,
      {1, ragged || table.shape[kHead] == 1 ? 1 : args.batch,
       args.padding ? batch.padded_length : args.length, std::max(table.shape[kColumn], pairs)});
}

void Run::store_centred(const attnc_tensor& k, const attnc_tensor& v) const {
  bool any = false;
  for (int64_t b = 0; cache && b < sources.batch; ++b) {
    if (!cache->awaits_centres(b)) continue;
    Arena arena(scratch_);
    cache->centre(Scratch(arena, backend, shape).converter, b, k, sources.of(b));
    any = true;
  }
  if (!any) return;
  for_each_token(sources, 2 * cache->storage().centre_size(), [&](const Token& token) {
    if (cache->awaits_centres(token.b))
      cache->store(token.converter, k, v, token.row, token.b, token.index);
  });
}

void Run::prepare(const Rotary& rotary) const {
  const bool has_angles = is_present(args.rotary_cos) || is_present(args.rotary_sin);
  if (has_angles) {
    check_angles(args.rotary_cos, "rotary_cos", rotary.pairs());
    check_angles(args.rotary_sin, "rotary_sin", rotary.pairs());
  }
  for (int64_t b = 0; b < args.batch; ++b) {
    const Range rows = sources.of(b);
    const int64_t before = cache ? cache->first_new(b) : 0;
    require(!apart || before == 0 || batch.before(b) == 0,
            "sequence {} has padding between its cache and its tokens, which needs skip_padding",
            b);
    reach_[b] = before + rows.size();
    if (!rotary.depends_on_length() || rows.empty() || has_angles) continue;
    if (args.positions) {
      const int32_t* const first = args.positions + sources.origin(b, rows.begin);
      reach_[b] = *std::max_element(first, first + rows.size()) + 1L;
    }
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
  if (!is_present(args.rotary_cos)) {
    rotary.aim(token.angles, args.positions ? args.positions[token.origin] : token.index,
               reach_[token.b]);
    return;
  }
  const auto copy = [&](const attnc_tensor& table, float* to) {
    const int64_t length = table.shape[kRow];
    std::copy_n(&scalar_of(broadcast(table), 0, token.origin / length, token.origin % length),
                rotary.pairs(), to);
  };
  copy(args.rotary_cos, token.angles.cos);
  copy(args.rotary_sin, token.angles.sin);
}

}  // namespace attnc::runtime
