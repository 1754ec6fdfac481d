#include "runtime/cpu/layer/cross_attention.h"

#include "runtime/base/error.h"

namespace attnc::runtime {

CrossAttention::CrossAttention(const Backend& backend, const attnc_layer_config& config,
                               const LayerShape& shape)
    : q_norm_(backend, config.q_norm, "q_norm", every_index(shape.head_dim), config.norm_epsilon),
      k_norm_(backend, config.k_norm, "k_norm", every_index(shape.head_dim), config.norm_epsilon),
      q_(backend, config, {shape.slice(Role::q, shape.map.live)}),
      kv_(backend, config,
          {shape.slice(Role::k, shape.map.live), shape.slice(Role::v, shape.map.live)}) {
  const Frequencies none(config, shape.head_dim);  // It refuses any rotary option.
}

CrossAttention::Call::Call(Arena& arena, const CrossAttention& layer, const Run& run,
                           RowView<float> out)
    : layer_(layer),
      run_(run),
      context_{run.args.batch, run.args.context_length, nullptr, run.args.context != nullptr},
      activations_(
          run.take_activations(arena, context_.batch * context_.length, run.shape.context_dim)),
      q_(Run::take_rows(arena, run.tokens, run.shape.heads * run.shape.head_dim)),
      kv_(Run::take_rows(arena, activations_.tokens(),
                         2 * run.shape.kv_heads * run.shape.head_dim)),
      out_(out),
      workspace_(run.take_workspace(arena, [&](const auto& bundle) { return plan_for(bundle); })) {}

Plan CrossAttention::Call::plan_for(const HeadMap::Bundle& bundle) const {
  const int64_t dim = run_.shape.head_dim;
  return run_.plan(run_.key_type(), dim, dim, bundle, context_.length);
}

Problem CrossAttention::Call::problem_for(const HeadMap::Bundle& bundle) const {
  const LayerShape& s = run_.shape;
  attnc_attention_args call = s.attention_options(run_.args, bundle.heads);
  call.q = heads_in(q_, run_.args, bundle.heads, s.head_dim);
  call.out = heads_in(out_, run_.args, bundle.heads, s.head_dim);
  call.k = heads_in(kv_, context_.batch, context_.length, bundle.kv_heads, s.head_dim);
  call.v = heads_in(kv_.from(s.kv_heads * s.head_dim), context_.batch, context_.length,
                    bundle.kv_heads, s.head_dim);
  if (run_.cache) run_.cache->attach(call, bundle.kv_heads);
  return run_.problem(call, bundle.heads);
}

void CrossAttention::Call::check() const {
  check_data(attnc_bhsd(run_.args.context, run_.type, 1, 1, activations_.tokens(), 1), "context");
  for (int64_t b = 0; !run_.args.context && b < run_.args.batch; ++b) {
    require(run_.batch.of(b).empty() || (run_.cache && run_.cache->first_new(b) > 0),
            "a cross layer needs a context, or a cache that holds one, but sequence {} has neither",
            b);
  }
  for (const HeadMap::Bundle& bundle : run_.shape.map.bundles)
    run_.check(plan_for(bundle), problem_for(bundle));
}

void CrossAttention::Call::compute() const {
  const LayerShape& s = run_.shape;
  if (s.heads == 0) return;
  if (run_.args.context) project_context();
  run_.project(layer_.q_, run_.x(), q_);
  if (layer_.q_norm_.enabled()) {
    run_.for_each_token(run_.batch, q_.stride, [&](const Run::Token& token) {
      layer_.q_norm_.apply({q_[token.row], s.head_dim}, s.heads);
    });
  }
  for (const HeadMap::Bundle& bundle : s.map.bundles)
    run_.attend(plan_for(bundle), problem_for(bundle), workspace_);
}

void CrossAttention::Call::project_context() const {
  const LayerShape& s = run_.shape;
  run_.project(layer_.kv_, activations_,
               {run_.args.context, run_.type, s.context_dim, s.context_dim}, kv_);
  if (!run_.cache && !layer_.k_norm_.enabled()) return;
  const int64_t rows = activations_.tokens();
  const attnc_tensor k = heads_in(kv_, 1, rows, {0, s.kv_heads}, s.head_dim);
  const attnc_tensor v = heads_in(kv_, 1, rows, {s.kv_heads, 2 * s.kv_heads}, s.head_dim);
  run_.for_each_token(context_, kv_.stride, [&](const Run::Token& token) {
    layer_.k_norm_.apply({kv_[token.row], s.head_dim}, s.kv_heads);
    run_.store(token, k, v);
  });
}

}  // namespace attnc::runtime
