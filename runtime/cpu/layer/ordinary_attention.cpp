#include "runtime/cpu/layer/ordinary_attention.h"

#include <span>

#include "runtime/call/layer/steps.h"

namespace attnc::runtime {
namespace {

std::vector<Slice> slices_of_x(const LayerShape& shape, const Rotary& rotary) {
  const auto turned = [&](Role role, int64_t heads) {
    Slice slice = shape.slice(role, shape.map.live);
    rotary.reorder(std::span(slice.rows).first(heads * shape.head_dim), shape.head_dim);
    return slice;
  };
  if (shape.has(Role::qkv)) return {turned(Role::qkv, shape.heads + shape.kv_heads)};
  if (shape.kind != LayerShape::Kind::self) return {turned(Role::q, shape.heads)};
  return {turned(Role::q, shape.heads), turned(Role::k, shape.kv_heads), turned(Role::v, 0)};
}

/// Returns how many of these heads are normalised together.
int64_t in_one_norm(const attnc_layer_config& config, int64_t heads) {
  return config.norm_across_heads ? heads : 1;
}

}  // namespace

OrdinaryAttention::OrdinaryAttention(const Backend& backend, const attnc_layer_config& config,
                                     const LayerShape& shape)
    : rotary_(backend, config, shape.head_dim),
      q_norm_(backend, config.q_norm, "q_norm",
              rotary_.order(shape.head_dim, in_one_norm(config, shape.heads)), config.norm_epsilon),
      k_norm_(backend, config.k_norm, "k_norm",
              rotary_.order(shape.head_dim, in_one_norm(config, shape.kv_heads)),
              config.norm_epsilon),
      v_norm_(backend, config.v_norm, "v_norm",
              every_index(shape.head_dim * in_one_norm(config, shape.kv_heads)),
              config.norm_epsilon),
      of_x_(backend, config, slices_of_x(shape, rotary_)) {
  if (shape.kind != LayerShape::Kind::cross) return;
  of_context_.emplace(
      backend, config,
      std::vector{shape.slice(Role::k, shape.map.live), shape.slice(Role::v, shape.map.live)});
}

OrdinaryAttention::Call::Call(Arena& arena, const OrdinaryAttention& layer, const Run& run,
                              RowView<float> out)
    : layer_(layer),
      run_(run),
      first_key_(is_cross() ? 0 : run.shape.q_width()),
      q_(Run::take_rows(arena, run.tokens,
                        run.apart ? run.shape.q_width() : run.shape.qkv_width())),
      projected_sources_(
          run.apart ? Run::take_rows(arena, run.sources.count(),
                                     first_key_ + run.shape.qkv_width() - run.shape.q_width())
                    : q_),
      kv_(projected_sources_.from(projected_sources_.data ? first_key_ : 0)),
      out_(out),
      workspace_(run.take_workspace(arena, [&](const auto& bundle) { return plan_for(bundle); })) {}

Plan OrdinaryAttention::Call::plan_for(const HeadMap::Bundle& bundle) const {
  const int64_t dim = run_.shape.head_dim;
  const bool has_dense_context = is_cross() && !run_.args.padding;
  return run_.plan(run_.key_type(), dim, dim, bundle,
                   has_dense_context ? run_.sources.length : run_.sources.count());
}

Problem OrdinaryAttention::Call::problem_for(const HeadMap::Bundle& bundle) const {
  attnc_attention_args call = attention_args(run_.shape, run_.args, bundle, q_, kv_, out_);
  run_.leave_out_padding(call);
  if (run_.cache) run_.cache->attach(call, bundle.kv_heads);
  Problem problem = run_.problem(call, bundle.heads);
  if (run_.cache) problem.centre_keys(*run_.cache, bundle.kv_heads.begin);
  return problem;
}

void OrdinaryAttention::Call::check() const {
  run_.prepare(layer_.rotary_);
  check_data(
      attnc_bhsd(run_.args.context, run_.type, 1, run_.args.batch, run_.args.context_length, 1),
      "context");
  for (int64_t b = 0; is_cross() && !run_.args.context && b < run_.args.batch; ++b) {
    require(run_.batch.of(b).empty() || (run_.cache && run_.cache->first_new(b) > 0),
            "a cross layer needs a context, or a cache that holds one, but sequence {} has neither",
            b);
  }
  for (const HeadMap::Bundle& bundle : run_.shape.map.bundles)
    run_.check(plan_for(bundle), problem_for(bundle));
}

void OrdinaryAttention::Call::project_inputs() const {
  if (run_.shape.heads == 0) return;
  const LayerShape& s = run_.shape;
  run_.project(layer_.of_x_, run_.x(), q_, {0, run_.apart ? s.q_width() : layer_.of_x_.width()});
  if (!run_.apart || run_.sources.are_held || run_.sources.count() == 0) return;
  const Linear& linear = layer_.of_context_ ? *layer_.of_context_ : layer_.of_x_;
  run_.project_sources(linear, projected_sources_, {first_key_, linear.width()});
}

// All of these steps take a token while it is in L1.
void OrdinaryAttention::Call::place() const {
  const LayerShape& s = run_.shape;
  const Rotary& rotary = layer_.rotary_;
  const Norm& q_norm = layer_.q_norm_;
  const Norm& k_norm = layer_.k_norm_;
  const Norm& v_norm = layer_.v_norm_;
  const bool normalises = q_norm.enabled() || k_norm.enabled() || v_norm.enabled();
  if (s.heads == 0 || !(run_.cache || rotary.enabled() || normalises)) return;
  const auto place_queries = [&](const Run::Token& token) {
    q_norm.apply_along(q_[token.row], s.q_width());
    run_.aim(rotary, token);
    rotary.apply(token.angles, {q_[token.row], s.head_dim}, s.heads);
  };
  if (run_.apart && (q_norm.enabled() || rotary.enabled()))
    run_.for_each_token(run_.batch, q_.stride, place_queries);

  const attnc_tensor k = heads_in(kv_, 1, run_.sources.count(), {0, s.kv_heads}, s.head_dim);
  const attnc_tensor v =
      heads_in(kv_, 1, run_.sources.count(), {s.kv_heads, 2 * s.kv_heads}, s.head_dim);
  const int64_t width = s.kv_heads * s.head_dim;
  run_.for_each_token(run_.sources, kv_.stride, [&](const Run::Token& token) {
    run_.apart ? run_.aim(rotary, token) : place_queries(token);
    if (run_.sources.are_held) return;
    k_norm.apply_along(kv_[token.row], width);
    v_norm.apply_along(kv_[token.row] + width, width);
    rotary.apply(token.angles, {kv_[token.row], s.head_dim}, s.kv_heads);
    run_.store(token, k, v);
  });
  if (!run_.sources.are_held) run_.store_centred(k, v);
}

}  // namespace attnc::runtime
