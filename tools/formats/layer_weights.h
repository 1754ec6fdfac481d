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
  /// With no prefix, the file must hold just one layer. A count of 0 is left to the file.
  /// Another tensor under the prefix may change the layer's result, so it is refused, unless
  /// `ignored` has its name there or that of a module that holds it.
  LayerWeights(const Safetensors& file, const std::string& prefix, int64_t heads, int64_t kv_heads,
               const std::vector<std::string>& ignored = {});

  /// Refers to this object.
  LayerConfig config() const;

 private:
  void read_heads(const Safetensors& file);

  int64_t heads_, kv_heads_, head_dim_ = 0;
  std::vector<int32_t> kept_;
  bool transposed_ = false;
  Array qkv_weight_, qkv_bias_, proj_weight_, proj_bias_;
};

/// The configuration of a Pruned, with its heads in the metadata (docs/heads.md).
void write_pruned(const std::string& path, const LayerConfig& config);

}  // namespace attnc::tools
