#include "runtime/model/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "runtime/base/tensor.h"
#include "runtime/model/config.h"

namespace attnc::model {
namespace {

const Json& entry_for_layer(const Config& config, std::string_view key, int64_t layer) {
  if (!config[key].is_array() || std::cmp_less_equal(config[key].size(), layer))
    config.reject(key, "it must be a list with an entry for each layer");
  return config[key][layer];
}

int64_t window_of(const Config& config, int64_t layer) {
  const int64_t size =
      config.flag("use_sliding_window", true) ? config.count("sliding_window", 0) : 0;
  if (config.has("layer_types")) {
    const Json& type = entry_for_layer(config, "layer_types", layer);
    if (type == "full_attention") return 0;
    if (type != "sliding_attention")
      Fields({{"a layer's type", type}}, config.file()).refuse("a layer's type");
    if (size == 0) config.reject("layer_types", "but no sliding_window is in use");
    return size;
  }
  if (config.has("sliding_window_pattern"))
    return (layer + 1) % config.count("sliding_window_pattern") == 0 ? 0 : size;
  return layer >= config.count("max_window_layers", 0, 0) ? size : 0;
}

std::vector<int32_t> kept_heads_of(const Config& config, int64_t layer, int64_t heads) {
  std::vector<int32_t> kept;
  const Json& listed = entry_for_layer(config, "attnc_kept_heads", layer);
  for (const Json& head : listed) {
    if (!head.is_number_unsigned() || head >= heads || (!kept.empty() && head <= kept.back()))
      break;
    kept.push_back(head);
  }
  if (!listed.is_array() || kept.empty() || kept.size() < listed.size())
    config.reject("attnc_kept_heads", "each entry must list some heads, in ascending order");
  return kept;
}

}  // namespace

Settings::Settings(const Config& config, const Part& part, int64_t layer)
    : causal(part.name == "decoder"),
      cross(part.name == "cross"),
      d_model(config.count("hidden_size")),
      heads(config.count(part.heads)),
      kv_heads(config.count("num_key_value_heads", heads)),
      window(window_of(config, layer)),
      softcap(config.positive("attn_logit_softcapping", 0)),
      epsilon(config.positive("rms_norm_eps", 0)) {
  if (config.flag("is_causal", causal) != causal && !cross) config.refuse("is_causal");
  if (heads > runtime::kMaxHeads)
    config.reject(part.heads, fmt::format("the limit is {}", runtime::kMaxHeads));
  if (heads % kv_heads != 0)
    config.reject("num_key_value_heads", fmt::format("it must divide the {} heads", heads));
  if (config.has("kv_lora_rank")) {
    if (kv_heads != heads) config.refuse("num_key_value_heads");
    q_rank = config.count("q_lora_rank", 0);
    rank = config.count("kv_lora_rank");
    shared = config.count("qk_rope_head_dim");
    head_dim = config.count("qk_nope_head_dim") + shared;
    value_dim = config.count("v_head_dim");
  } else {
    head_dim = value_dim = config.count("head_dim", d_model / heads);
    if (head_dim == 0) config.reject(part.heads, "it must be at most the model's width");
  }
  if (config.has("rope_theta")) rope.emplace(config, rank > 0 ? shared : head_dim, window > 0);

  if (config.flag("scale_attn_weights", true))
    scale /= std::sqrt(config.positive("query_pre_attn_scalar", head_dim));
  if (config.flag("scale_attn_by_inverse_layer_idx")) scale /= static_cast<double>(layer + 1);
  if (rope && rank > 0) scale *= rope->score_factor;

  kept_heads.resize(heads);
  std::iota(kept_heads.begin(), kept_heads.end(), 0);
  if (config.has("attnc_kept_heads") && !cross) kept_heads = kept_heads_of(config, layer, heads);
}

attnc_layer_config Settings::layer_config() {
  attnc_layer_config c = {sizeof(c), heads, kv_heads, head_dim};
  c.has_scale = 1;
  c.scale = static_cast<float>(scale);
  c.bidirectional = causal ? 0 : 1;
  c.cross = cross ? 1 : 0;
  c.softcap = static_cast<float>(softcap);
  c.norm_epsilon = static_cast<float>(epsilon);
  if (window > 0) {
    c.has_window = 1;
    c.window_left = window - 1;
    c.window_right = -1;
  }
  if (std::ssize(kept_heads) < heads) {
    c.kept_heads = kept_heads.data();
    c.kept_count = std::ssize(kept_heads);
  }
  if (!rope) return c;
  c.rotary = rope->pairing;
  c.rotary_base = rope->base;
  c.rotary_dim = rope->turned;
  if (rope->scaling.rope_type != 0) c.rotary_scaling = &rope->scaling;
  if (rope->scaling.rope_type == ATTNC_ROPE_LONGROPE) {
    rope->scaling.short_factor = rope->short_factor.data();
    rope->scaling.long_factor = rope->long_factor.data();
  }
  return c;
}

}  // namespace attnc::model
