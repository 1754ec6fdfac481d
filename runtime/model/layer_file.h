// One layer in a safetensors file with no config. It may be a pruned one (docs/heads.md).
#pragma once

#include "runtime/model/tensors.h"

namespace attnc::model {

/// What the file does not say itself.
struct LayerChoice {
  std::string prefix;                ///< It may be empty if the file has just one layer.
  int64_t heads = 0, kv_heads = 0;   ///< 0: as a pruned file's metadata has them.
  std::vector<std::string> ignored;  ///< As in Scope.
};

std::unique_ptr<LoadedLayer> read_layer_file(Safetensors file, const LayerChoice& choice);

/// Returns the bytes of a pruned file. The configuration has kept_heads, and dense weights.
std::string pruned_file(const attnc_layer_config& config);

}  // namespace attnc::model
