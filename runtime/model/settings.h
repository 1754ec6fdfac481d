// What a config says about one layer.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/model/families.h"

namespace attnc::model {

class Config;

struct Rope {
  /// At most `dim` components turn. `slides` says whether the layer has a window.
  Rope(const Config& config, int64_t dim, bool slides);

  attnc_rotary pairing;
  float base = 0;
  int64_t turned = 0;
  attnc_rotary_scaling scaling{};  ///< Its rope_type is 0 for none, and its pointers are not set.
  std::vector<float> short_factor, long_factor;
  std::vector<float> frequencies;  ///< If there are any, they replace the base.
  double score_factor = 1;         ///< Latent attention multiplies its scale by this.
};

struct Settings {
  Settings(const Config& config, const Part& part, int64_t layer);

  /// Returns a configuration without tensors, which points into this object.
  attnc_layer_config layer_config();

  bool causal, cross;
  int64_t d_model, heads, kv_heads = 0, head_dim = 0, value_dim = 0;
  int64_t q_rank = 0, rank = 0, shared = 0;  ///< Of latent attention.
  /// How many keys a query sees, or 0 for all. Unless the layer is causal, it sees as far ahead.
  int64_t window = 0;
  bool values_are_keys = false;  ///< Whether one projection makes both.
  /// Whether it attends to an earlier layer's keys and values, or a later layer attends to its own.
  bool borrows = false, lends = false;
  /// For each key from some reach before its query to as far after, its bucket of distances.
  std::vector<int64_t> buckets;
  double scale = 1, softcap, epsilon;
  std::optional<Rope> rope;
  std::vector<int32_t> kept_heads;  ///< All of them, unless the model was pruned.
};

}  // namespace attnc::model
