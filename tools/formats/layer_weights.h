// One attention layer's weights, found in a safetensors file.
#pragma once

#include <attnc/attnc.hpp>

#include <string>

#include "tools/formats/safetensors.h"

namespace attnc::tools {

/// Knows attnc's names (qkv and proj) and GPT-2's (c_attn and c_proj, stored transposed).
class LayerWeights {
 public:
  /// With no prefix, the file must hold just one layer.
  LayerWeights(const Safetensors& file, const std::string& prefix);

  /// Refers to this object. The heads are left for the caller to set.
  LayerConfig config() const;

 private:
  bool transposed_ = false;
  Array qkv_weight_, qkv_bias_, proj_weight_, proj_bias_;
};

}  // namespace attnc::tools
