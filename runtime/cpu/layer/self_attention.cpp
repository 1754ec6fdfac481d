#include "runtime/cpu/layer/self_attention.h"

#include <span>

namespace attnc::runtime {
namespace {

std::vector<Slice> qkv_slices(const LayerShape& shape, const Rotary& rotary) {
  const auto turned = [&](Role role, int64_t heads) {
    Slice slice = shape.slice(role, shape.map.live);
    rotary.reorder(std::span(slice.rows).first(heads * shape.head_dim), shape.head_dim);
    return slice;
  };
  if (shape.has(Role::qkv)) return {turned(Role::qkv, shape.heads + shape.kv_heads)};
  return {turned(Role::q, shape.heads), turned(Role::k, shape.kv_heads), turned(Role::v, 0)};
}

}  // namespace

SelfAttention::SelfAttention(const Backend& backend, const attnc_layer_config& config,
                             const LayerShape& shape)
    : rotary_(backend, config, shape.head_dim),
      q_norm_(backend, config.q_norm, "q_norm", rotary_.order(shape.head_dim), config.norm_epsilon),
      k_norm_(backend, config.k_norm, "k_norm", rotary_.order(shape.head_dim), config.norm_epsilon),
      qkv_(backend, config, qkv_slices(shape, rotary_)) {}

SelfAttention::Call::Call(Arena& arena, const SelfAttention& layer, const Run& run,
                          RowView<float> out)
    : layer_(layer),
      run_(run),
      qkv_(Run::take_rows(arena, run.tokens, run.shape.qkv_width())),
      out_(out),
      workspace_(run.take_workspace(arena, [&](const auto& bundle) { return plan_for(bundle); })) {}

Plan SelfAttention::Call::plan_for(const HeadMap::Bundle& bundle) const {
  return run_.plan(run_.key_type(), run_.shape.head_dim, run_.shape.head_dim, bundle, run_.tokens);
}

Problem SelfAttention::Call::problem_for(const HeadMap::Bundle& bundle) const {
  attnc_attention_args call = run_.shape.attention_args(run_.args, qkv_, out_, bundle);
  if (run_.cache) run_.cache->attach(call, bundle.kv_heads);
  return run_.problem(call, bundle.heads);
}

void SelfAttention::Call::check() const {
  run_.prepare(layer_.rotary_);
  for (const HeadMap::Bundle& bundle : run_.shape.map.bundles)
    run_.check(plan_for(bundle), problem_for(bundle));
}

void SelfAttention::Call::compute() const {
  if (run_.shape.heads == 0) return;
  run_.project(layer_.qkv_, run_.x(), qkv_);
  if (run_.cache || layer_.rotary_.enabled() || layer_.q_norm_.enabled() ||
      layer_.k_norm_.enabled()) {
    finish_projection();
  }
  for (const HeadMap::Bundle& bundle : run_.shape.map.bundles)
    run_.attend(plan_for(bundle), problem_for(bundle), workspace_);
}

// All of these steps take a token while it is in L1.
void SelfAttention::Call::finish_projection() const {
  const LayerShape& s = run_.shape;
  const int64_t first_value = s.heads + s.kv_heads;
  const attnc_tensor k = heads_in(qkv_, 1, run_.tokens, {s.heads, first_value}, s.head_dim);
  const attnc_tensor v =
      heads_in(qkv_, 1, run_.tokens, {first_value, first_value + s.kv_heads}, s.head_dim);
  run_.for_each_token(run_.batch, s.qkv_width(), [&](const Run::Token& token) {
    const RowView<float> heads = {qkv_[token.row], s.head_dim};
    layer_.q_norm_.apply(heads, s.heads);
    layer_.k_norm_.apply(heads.from(0, s.heads), s.kv_heads);
    run_.aim(layer_.rotary_, token);
    layer_.rotary_.apply(token.angles, heads, first_value);
    run_.store(token, k, v);
  });
}

}  // namespace attnc::runtime
