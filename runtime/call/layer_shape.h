// A layer's checked sizes, which the CPU and CUDA share.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>

#include "runtime/base/matrix.h"
#include "runtime/call/head_map.h"

namespace attnc::runtime {

/// Checks the batch and the length, and returns the number of rows in x.
int64_t token_count(const attnc_layer_args& args);

/// Checks the type of x and y, and returns it.
attnc_dtype activation_type(const attnc_layer_args& args);

/// A layer's sizes, checked against its weights.
struct LayerShape {
  explicit LayerShape(const attnc_layer_config& config);

  int64_t qkv_width() const { return (heads + (2 * kv_heads)) * head_dim; }

  /// Returns the attention call for a bundle. Q, K and V are strided views of `qkv`, and the output
  /// is a view of `out`, so nothing is transposed.
  attnc_attention_args attention_args(const attnc_layer_args& args, RowView<float> qkv,
                                      RowView<float> out, const HeadMap::Bundle& bundle) const;

  HeadMap map;
  int64_t d_model, head_dim;
  int64_t named_heads;      ///< The number of heads before pruning.
  int64_t heads, kv_heads;  ///< The numbers of heads that are computed.
  bool has_scale;
  float scale;
};

}  // namespace attnc::runtime
