#include "runtime/call/layer/layer_shape.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

int64_t checked_kv_heads(const attnc_layer_config& config) {
  const int64_t heads = config.heads;
  const int64_t kv_heads = config.kv_heads == 0 ? heads : config.kv_heads;
  require(heads > 0 && heads <= kMaxHeads, "heads is {}; it must be from 1 to {}", heads,
          kMaxHeads);
  require(kv_heads > 0 && heads % kv_heads == 0,
          "heads is {}, which is not a multiple of the {} kv_heads", heads, kv_heads);
  return kv_heads;
}

LayerShape::Kind kind_of(const attnc_layer_config& config) {
  using enum LayerShape::Kind;
  if (config.borrows_cache) {
    require(!config.cross, "borrows_cache and cross are both set");
    return borrowing;
  }
  if (!is_present(config.kv_down_weight)) return config.cross ? cross : self;
  if (config.cross) unsupported("latent attention is not offered across to a context");
  return latent;
}

int64_t checked_columns(const attnc_matrix& m, std::string_view name, std::string_view meaning) {
  require(is_present(m), "{} is absent", name);
  require(m.columns > 0 && m.columns <= kMaxExtent, "{} has {} columns, but {} must be at least 1",
          name, m.columns, meaning);
  return m.columns;
}

}  // namespace

attnc_dtype activation_type(const attnc_layer_args& args) {
  if (args.dtype == ATTNC_NONE) return ATTNC_F32;
  require(is_float(args.dtype), "x is {}, but it must be f32, f16 or bf16", type_name(args.dtype));
  return args.dtype;
}

int64_t token_count(const attnc_layer_args& args) {
  require(
      args.batch >= 0 && args.batch <= kMaxExtent && args.length >= 0 && args.length <= kMaxExtent,
      "batch is {} and length is {}; each must be from 0 to {}", args.batch, args.length,
      kMaxExtent);
  return args.starts ? args.length : args.batch * args.length;
}

float checked_norm(const float* gains, std::string_view name, int64_t width, float epsilon) {
  if (epsilon == 0) epsilon = 1e-6f;
  require(!gains || (std::isnormal(epsilon) && epsilon > 0),
          "norm_epsilon is {}; it must be positive and finite", epsilon);
  for (int64_t x = 0; gains && x < width; ++x)
    require(std::isfinite(gains[x]), "{}[{}] is not finite", name, x);
  return epsilon;
}

attnc_tensor heads_in(RowView<float> rows, int64_t batch, int64_t length, Range heads,
                      int64_t dim) {
  return {rows.data + (heads.begin * dim),
          ATTNC_F32,
          {batch, heads.size(), length, dim},
          {length * rows.stride, dim, rows.stride, 1}};
}

LayerShape::LayerShape(const attnc_layer_config& config)
    : kind(kind_of(config)),
      map(config, checked_kv_heads(config)),
      head_dim(config.head_dim),
      named_heads(config.heads),
      heads(std::ssize(map.live.heads)),
      kv_heads(std::ssize(map.live.kv_heads)),
      window(config.has_window ? config.window_left : -1) {
  kind == Kind::latent ? find_latent_sizes(config) : find_sizes(config);
  expect_weights(config);
  check_weights(config);
  check_norms(config);
  take_options(config);
}

void LayerShape::find_sizes(const attnc_layer_config& config) {
  const bool apart = kind != Kind::self || is_present(config.q_weight);
  d_model = apart ? checked_columns(config.q_weight, "q_weight", "d_model")
                  : checked_columns(config.qkv_weight, "qkv_weight", "d_model");
  context_dim = kind == Kind::cross
                    ? checked_columns(config.k_weight, "k_weight", "the context's width")
                    : d_model;
  if (head_dim == 0) {
    require(d_model % named_heads == 0, "d_model is {}, which is not divisible by the {} heads",
            d_model, named_heads);
    head_dim = d_model / named_heads;
  }
  require(head_dim > 0 && head_dim <= kMaxExtent, "head_dim is {}; it must be positive", head_dim);
  value_dim = head_dim;
}

void LayerShape::find_latent_sizes(const attnc_layer_config& config) {
  require(config.kv_heads == 0 || config.kv_heads == config.heads,
          "kv_heads is {}, but in latent attention each head has its own key", config.kv_heads);
  d_model = checked_columns(config.kv_down_weight, "kv_down_weight", "d_model");
  rank = checked_columns(config.kv_up_weight, "kv_up_weight", "the rank");
  const int64_t width = config.kv_down_weight.rows;
  require(width >= rank && width <= kMaxExtent,
          "kv_down_weight has {} rows, but it needs the {} columns of kv_up_weight", width, rank);
  shared = width - rank;
  require(head_dim > shared && head_dim <= kMaxExtent,
          "head_dim is {}; in latent attention it must be more than the {} shared components",
          head_dim, shared);
  const int64_t outputs = checked_columns(config.proj_weight, "proj_weight", "value_dim");
  value_dim = ceil_div(outputs, std::ssize(map.stored.heads));
  if (is_present(config.q_down_weight))
    q_rank = checked_columns(config.q_weight, "q_weight", "the queries' rank");
}

void LayerShape::expect_weights(const attnc_layer_config& config) {
  using enum Stretch::Per;
  const WeightAxis model = {{layer, d_model}};
  const WeightAxis outputs = {{head, value_dim}};
  weights_[Role::proj] = {model, outputs};
  if (is_present(config.gate_weight)) weights_[Role::gate] = {outputs, model};
  if (kind == Kind::self && !is_present(config.q_weight)) {
    weights_[Role::qkv] = {qkv_axis(head_dim), model};
    return;
  }
  weights_[Role::q] = {{{head, head_dim}}, {{layer, q_rank > 0 ? q_rank : d_model}}};
  if (kind == Kind::borrowing) return;
  if (kind != Kind::latent) {
    weights_[Role::k] = weights_[Role::v] = {{{kv_head, head_dim}}, {{layer, context_dim}}};
    return;
  }
  if (q_rank > 0) weights_[Role::q_down] = {{{layer, q_rank}}, model};
  weights_[Role::kv_down] = {{{layer, rank + shared}}, model};
  weights_[Role::kv_up] = {{{head, head_dim - shared + value_dim}}, {{layer, rank}}};
}

void LayerShape::check_weights(const attnc_layer_config& config) {
  for (const MatrixField& field : kMatrixFields) {
    const attnc_matrix& given = config.*field.given;
    if (!has(field.role)) {
      require(!is_present(given), "{} is given, but the layer's other weights leave it no use",
              field.name);
    } else if (!field.is_bias || is_present(given)) {
      require(is_present(given), "{} is absent", field.name);
      const attnc_matrix layout = layout_of(field);
      check_matrix(given, field.name, layout.rows, layout.columns);
      if (!field.is_bias) weights_[field.role].type = given.dtype;
    }
  }
  if (!has(Role::k)) return;
  const attnc_dtype type = config.k_weight.dtype;
  require(config.q_weight.dtype == type && config.v_weight.dtype == type,
          "q_weight, k_weight and v_weight are {}, {} and {}; they must have one type",
          type_name(config.q_weight.dtype), type_name(type), type_name(config.v_weight.dtype));
}

void LayerShape::check_norms(const attnc_layer_config& config) const {
  const bool of_heads = config.q_norm || config.k_norm || config.v_norm;
  require(kind != Kind::latent || !of_heads,
          "q_norm, k_norm or v_norm is given, but latent attention has q_down_norm and "
          "kv_down_norm");
  require(kind != Kind::borrowing || !(config.k_norm || config.v_norm),
          "k_norm or v_norm is given, but the layer borrows its keys and values");
  require(!config.q_down_norm || q_rank > 0, "q_down_norm is given, but q_down_weight is not");
  require(!config.kv_down_norm || rank > 0, "kv_down_norm is given, but kv_down_weight is not");
  require(config.norm_epsilon == 0 || of_heads || config.q_down_norm || config.kv_down_norm,
          "norm_epsilon is set, but nothing is normalised");
  if (!config.norm_across_heads) return;
  require(of_heads, "norm_across_heads is set, but no head is normalised");
  if (heads < named_heads)
    unsupported("norm_across_heads needs every head, so none may be pruned or have a gate of 0");
}

void LayerShape::take_options(const attnc_layer_config& config) {
  options_ = checked_attention_options(config);
  check_slopes_and_sinks(config.alibi_slopes, config.sinks, named_heads);
  rotates_ = config.rotary != ATTNC_ROTARY_NONE;
  if (config.distance_bias || config.distance_count != 0)
    distance_bias_.emplace(config.distance_bias, named_heads, config.distance_count);
  require(kind != Kind::cross ||
              !(config.has_window || config.alibi_slopes || distance_bias_ || rotates_),
          "a cross layer has no window, alibi_slopes, distance_bias or rotary embedding, since its "
          "queries have no positions in the context");
  for (const int32_t name : map.live.heads) {
    if (config.alibi_slopes) alibi_slopes_.push_back(config.alibi_slopes[name]);
    if (config.sinks) sinks_.push_back(config.sinks[name]);
  }
}

attnc_matrix LayerShape::layout_of(const MatrixField& field) const {
  const Weight& weight = weights_.at(field.role);
  const int64_t rows = map.stored.extent(weight.rows);
  return field.is_bias
             ? attnc_matrix{nullptr, ATTNC_F32, 1, rows}
             : attnc_matrix{nullptr, weight.type, rows, map.stored.extent(weight.columns)};
}

Slice LayerShape::slice(Role role, const HeadSet& some) const {
  const Weight& weight = weights_.at(role);
  return {role, map.stored.indices(weight.rows, some), map.stored.indices(weight.columns, some)};
}

bool LayerShape::is_all_bf16() const {
  return std::ranges::all_of(weights_, [](const auto& w) { return w.second.type == ATTNC_BF16; });
}

void LayerShape::check(const attnc_layer_args& args) const {
  require(!(args.causal && args.bidirectional), "causal and bidirectional are both set");
  check_tolerance(args.tolerance);
  require(!args.positions || rotates_,
          "positions is given, but the layer has no rotary embedding to use them");
  require(kind != Kind::borrowing || args.cache,
          "this layer borrows its keys and values, so it needs the cache of the layer that makes "
          "them, which cannot be a paged one");
  const bool has_angles = is_present(args.rotary_cos) || is_present(args.rotary_sin);
  require(!has_angles || rotates_, "rotary_cos is given, but the layer has no rotary embedding");
  require(!has_angles || !args.positions, "positions and rotary_cos are both given");
  require(args.padding || !args.skip_padding, "skip_padding is set, but padding is not given");
  if (args.padding && (args.starts || args.contributions || args.statistics))
    unsupported("padding is not offered with starts, contributions or statistics");
  if (kind != Kind::cross) {
    require(!args.context && args.context_length == 0,
            "a context is given, but this is not a cross layer");
    return;
  }
  require(!args.causal, "a cross layer cannot be causal");
  require(!args.skip_padding, "skip_padding is set, but a cross layer's padding is its context's");
  require(!args.padding || args.context, "padding is given, but not the context that has it");
  require(args.context_length >= 0 && args.context_length <= kMaxExtent,
          "context_length is {}; it must be from 0 to {}", args.context_length, kMaxExtent);
}

attnc_attention_args LayerShape::attention_options(const attnc_layer_args& args, Range some) const {
  attnc_attention_args call = options_;
  if (args.causal || args.bidirectional) call.causal = args.causal;
  if (!alibi_slopes_.empty()) call.alibi_slopes = &alibi_slopes_[some.begin];
  if (!sinks_.empty()) call.sinks = &sinks_[some.begin];
  if (args.tolerance != 0 || args.has_tolerance) call.tolerance = args.tolerance;
  call.mask = args.mask;
  call.params = args.params;
  call.params_size = args.params_size;
  call.sequences = args.batch;
  call.q_starts = args.starts;
  call.kv_starts = kind == Kind::cross ? nullptr : args.starts;
  call.stream = args.stream;
  return call;
}

}  // namespace attnc::runtime
