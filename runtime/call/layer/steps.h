// A layer's steps, which every device and every kind of layer takes in this order.
#pragma once

#include "runtime/call/layer/layer_shape.h"

namespace attnc::runtime {

template <class Call>
void take_steps(const LayerShape& shape, const attnc_layer_args& args, const Call& call) {
  call.project_inputs();
  call.place();  // It normalises and rotates the heads, and stores keys and values in the cache.
  if (token_count(args) == 0) return;
  for (const HeadMap::Bundle& bundle : shape.map.bundles) call.attend(bundle);
  call.apply_gates();
  call.project_output();
}

/// Returns a bundle's call of attention, without its cache. Each row holds one token's heads.
template <class Rows>
attnc_attention_args attention_args(const LayerShape& shape, const attnc_layer_args& args,
                                    const HeadMap::Bundle& bundle, const Rows& queries,
                                    const Rows& keys_and_values, const Rows& outputs) {
  const auto view = [&](const Rows& rows, Range heads, bool of_context) {
    return heads_in(rows, args.starts && !of_context ? 1 : args.batch,
                    of_context ? args.context_length : args.length, heads, shape.head_dim);
  };
  const bool cross = shape.kind == LayerShape::Kind::cross;
  attnc_attention_args call = shape.attention_options(args, bundle.heads);
  call.q = view(queries, bundle.heads, false);
  call.k = view(keys_and_values, bundle.kv_heads, cross);
  call.v = view(keys_and_values.from(shape.kv_heads * shape.head_dim), bundle.kv_heads, cross);
  call.out = view(outputs, bundle.heads, false);
  return call;
}

}  // namespace attnc::runtime
