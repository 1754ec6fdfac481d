#include "runtime/model/layer_types.h"

#include <algorithm>
#include <utility>

namespace attnc::model {
namespace {

using enum LayerType;

LayerType listed_type(const Config& config, int64_t layer) {
  const Json& type = entry_for_layer(config, "layer_types", layer);
  if (type == "full_attention" || type == "attention") return full;
  if (config.family().is_hybrid &&
      (type == "conv" || type == "linear_attention" || type == "mamba"))
    return other;
  if (type != "sliding_attention")
    Fields({{"a layer's type", type}}, config.file()).refuse("a layer's type");
  if (window_size(config) == 0) config.reject("layer_types", "but no sliding_window is in use");
  return sliding;
}

bool ends_period(const Config& config, std::string_view period, int64_t layer) {
  return (layer + 1) % config.count(period) == 0;
}

bool attends_in_hybrid(const Config& config, int64_t layer) {
  if (config.has("full_attention_interval"))
    return ends_period(config, "full_attention_interval", layer);
  const Json& listed = config["full_attn_idxs"];
  return listed == true || std::ranges::count(listed, Json(layer)) > 0;
}

bool slides(const Config& config, int64_t layer) {
  if (config.has("global_attn_every_n_layers"))
    return layer % config.count("global_attn_every_n_layers") != 0;
  if (config.has("sliding_window_pattern"))
    return !ends_period(config, "sliding_window_pattern", layer);
  if (config.has("no_rope_layer_interval")) return !rotates(config, layer);
  return layer >= config.count("max_window_layers", 0, 0);
}

}  // namespace

LayerType type_of_layer(const Config& config, int64_t layer) {
  if (config.family().last_is_full && layer + 1 == config.count("num_hidden_layers")) return full;
  if (config.has("layer_types")) return listed_type(config, layer);
  if (config.family().is_hybrid) return attends_in_hybrid(config, layer) ? full : other;
  return window_size(config) > 0 && slides(config, layer) ? sliding : full;
}

int64_t window_size(const Config& config) {
  if (config.has("local_attention")) return (config.count("local_attention") / 2) + 1;
  return config.flag("use_sliding_window", true) ? config.count("sliding_window", 0) : 0;
}

bool rotates(const Config& config, int64_t layer) {
  // Despite its name, this lists the layers that do.
  if (config.has("no_rope_layers")) {
    const Json& entry = entry_for_layer(config, "no_rope_layers", layer);
    if (entry != 0 && entry != 1) config.reject("no_rope_layers", "each entry must be 0 or 1");
    return entry == 1;
  }
  if (config.has("no_rope_layer_interval"))
    return !ends_period(config, "no_rope_layer_interval", layer);
  if (config.has("position_embedding_type")) return config["position_embedding_type"] == "rope";
  return config.has("rope_theta");
}

int64_t first_borrower(const Config& config) {
  const int64_t borrowers = config.count("num_kv_shared_layers", 0, 0);
  return borrowers == 0 ? INT64_MAX : config.count("num_hidden_layers") - borrowers;
}

bool is_lender(const Config& config, int64_t layer) {
  const int64_t end = first_borrower(config);
  if (end == INT64_MAX) return false;
  for (int64_t later = layer + 1; later < end; ++later) {
    if (type_of_layer(config, later) == type_of_layer(config, layer)) return false;
  }
  return layer < end;
}

const Json& entry_for_layer(const Config& config, std::string_view key, int64_t layer) {
  if (!config[key].is_array() || std::cmp_less_equal(config[key].size(), layer))
    config.reject(key, "it must be a list with an entry for each layer");
  return config[key][layer];
}

}  // namespace attnc::model
