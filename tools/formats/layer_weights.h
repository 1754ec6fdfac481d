// One attention layer's weights, found in a safetensors file.
#pragma once

#include <attnc/attnc.hpp>

#include <string>
#include <vector>

#include "tools/formats/safetensors.h"

namespace attnc::tools {

/// Knows attnc's names (qkv and proj) and GPT-2's (c_attn and c_proj, stored transposed).
class LayerWeights {
 public:
  /// With no prefix, the file must hold just one layer. A head count of 0 is read from the file.
  /// Any other tensor under the prefix may change the layer's result, so it is refused unless
  /// `ignored` names it or a module that holds it. Those names leave out the prefix.
  LayerWeights(const Safetensors& file, const std::string& prefix, int64_t heads, int64_t kv_heads,
               const std::vector<std::string>& ignored = {});

  /// The result points into this object, and must not outlive it.
  LayerConfig config() const;

 private:
  void read_heads(const Safetensors& file);

  int64_t heads_, kv_heads_, head_dim_ = 0;
  std::vector<int32_t> kept_;
  bool transposed_ = false;
  Array qkv_weight_, qkv_bias_, proj_weight_, proj_bias_;
};

/// Saves the weights of an attnc::Pruned, with its kept heads in the metadata (docs/heads.md).
void write_pruned(const std::string& path, const LayerConfig& config);

}  // namespace attnc::tools
