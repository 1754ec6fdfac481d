// What a layer is, wherever it runs.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>

#include "runtime/base/matrix.h"
#include "runtime/call/head_map.h"

namespace attnc::runtime {

/// The rows of x, once the batch and the length are checked.
int64_t token_count(const attnc_layer_args& args);

/// A layer's sizes, checked against its weights.
struct LayerShape {
  explicit LayerShape(const attnc_layer_config& config);

  int64_t qkv_width() const { return (heads + (2 * kv_heads)) * head_dim; }

  /// Q, K, V and the output are views of the two products' rows, so nothing is transposed.
  attnc_attention_args attention_args(const attnc_layer_args& args, RowView<float> qkv,
                                      RowView<float> out, const HeadMap::Bundle& bundle) const;

  HeadMap map;
  int64_t d_model, head_dim;
  int64_t named_heads;      ///< Before any was pruned.
  int64_t heads, kv_heads;  ///< That run.
  bool has_scale;
  float scale;
};

}  // namespace attnc::runtime
