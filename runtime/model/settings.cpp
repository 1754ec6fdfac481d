#include "runtime/model/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <utility>

#include "runtime/base/tensor.h"
#include "runtime/model/config.h"
#include "runtime/model/layer_types.h"

namespace attnc::model {
namespace {

/// Returns the sizes that one layer has in place of the config's.
Fields own_sizes(const Config& config, int64_t layer, LayerType type) {
  const Json& listed = config["per_layer_config"];
  Json own = Json::object();
  if (listed == true) {
    if (type == LayerType::full) own["head_dim"] = config.count("global_head_dim");
    if (type == LayerType::full && config.flag("attention_k_eq_v"))
      own["num_key_value_heads"] = config["num_global_key_value_heads"];
    return {own, config.file()};
  }
  const char* const rule = "it must have an object under the number of each layer that it lists";
  if (!listed.is_null() && !listed.is_object()) config.reject("per_layer_config", rule);
  for (const auto& [number, sizes] : listed.items()) {
    int64_t index = 0;
    const char* const end = number.data() + number.size();
    if (std::from_chars(number.data(), end, index).ptr != end || !sizes.is_object())
      config.reject("per_layer_config", rule);
    if (index == layer) own = sizes;
  }
  for (const auto& [key, value] : own.items()) {
    if (key != "head_dim" && key != "num_key_value_heads") Fields(own, config.file()).refuse(key);
  }
  return {own, config.file()};
}

/// Half of a direction's buckets hold one distance each. The rest widen up to the reach.
std::vector<int64_t> buckets_of(const Config& config, bool causal) {
  constexpr int64_t kLongestReach = 1 << 16;
  const int64_t count = config.count("relative_attention_num_buckets", {}, 4) / (causal ? 1 : 2);
  const int64_t exact = count / 2;
  const int64_t reach = config.count("relative_attention_max_distance", {}, exact + 1);
  if (reach > kLongestReach) config.refuse("relative_attention_max_distance");
  // These are in f32, as the model's are, since some distances lie on the edge of a bucket.
  const auto span =
      static_cast<float>(std::log(static_cast<double>(reach) / static_cast<double>(exact)));
  const auto bucket = [&](int64_t distance) {
    if (distance < exact) return distance;
    const float share = std::log(static_cast<float>(distance) / static_cast<float>(exact)) / span;
    return std::min(exact + static_cast<int64_t>(share * static_cast<float>(count - exact)),
                    count - 1);
  };
  std::vector<int64_t> buckets;
  for (int64_t before = reach; before >= 0; --before) buckets.push_back(bucket(before));
  for (int64_t after = 1; after <= reach; ++after)
    buckets.push_back(causal ? 0 : count + bucket(after));
  return buckets;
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
      softcap(config.positive("attn_logit_softcapping", 0)),
      epsilon(config.positive("rms_norm_eps", 0)) {
  const LayerType type = type_of_layer(config, layer);
  if (type == LayerType::other)
    throw Refusal(config.file(), fmt::format("layer {} has no softmax attention", layer));
  const Fields own = own_sizes(config, layer, type);
  kv_heads = own.count("num_key_value_heads", config.count("num_key_value_heads", heads));
  window = type == LayerType::sliding ? window_size(config) : 0;
  values_are_keys = config.flag("attention_k_eq_v") && window == 0;
  borrows = layer >= first_borrower(config);
  lends = is_lender(config, layer);
  if (!part.names.buckets.empty()) buckets = buckets_of(config, causal);

  if (config.flag("is_causal", causal) != causal && !cross) config.refuse("is_causal");
  // With "vision" the text stays causal, and an image's tokens come with a mask.
  const char* const both_ways = "use_bidirectional_attention";
  if (config.has(both_ways) && config[both_ways] != "vision") config.refuse(both_ways);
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
    head_dim = value_dim = own.count("head_dim", config.count("head_dim", d_model / heads));
    if (head_dim == 0) config.reject(part.heads, "it must be at most the model's width");
  }
  if (rotates(config, layer)) rope.emplace(config, rank > 0 ? shared : head_dim, window > 0);

  if (config.flag("scale_attn_weights", true))
    scale /= std::sqrt(config.positive("query_pre_attn_scalar", head_dim));
  scale = config.positive("attention_multiplier", scale);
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
  c.borrows_cache = borrows ? 1 : 0;
  c.softcap = static_cast<float>(softcap);
  c.norm_epsilon = static_cast<float>(epsilon);
  if (window > 0) {
    c.has_window = 1;
    c.window_left = window - 1;
    c.window_right = causal ? -1 : c.window_left;
  }
  if (std::ssize(kept_heads) < heads) {
    c.kept_heads = kept_heads.data();
    c.kept_count = std::ssize(kept_heads);
  }
  if (!rope) return c;
  c.rotary = rope->pairing;
  c.rotary_base = rope->base;
  if (!rope->frequencies.empty()) c.rotary_frequencies = rope->frequencies.data();
  c.rotary_dim = rope->turned;
  if (rope->scaling.rope_type != 0) c.rotary_scaling = &rope->scaling;
  if (rope->scaling.rope_type == ATTNC_ROPE_LONGROPE) {
    rope->scaling.short_factor = rope->short_factor.data();
    rope->scaling.long_factor = rope->long_factor.data();
  }
  return c;
}

}  // namespace attnc::model
