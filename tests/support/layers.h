// Random layers, and calls of them.
#pragma once

#include <cmath>

#include "tests/support/tester.h"

namespace attnc::test {

inline attnc_matrix matrix(Memory& m, attnc_dtype type, int64_t rows, int64_t columns) {
  const void* data =
      m.normal(type, {1, 1, rows, columns}, Layout::bhsd, 1 / std::sqrt(columns)).data;
  return m.chance(0.5) ? attnc_dense(data, type, rows, columns)
                       : attnc_matrix{data, type, rows, columns, 1, rows};
}

inline LayerConfig make_config(Memory& m, int64_t d_model, int64_t heads, int64_t kv_heads,
                               int64_t head_dim, attnc_dtype type = ATTNC_F32) {
  LayerConfig config;
  config.heads = heads;
  config.kv_heads = kv_heads;
  config.head_dim = head_dim;
  config.qkv_weight = matrix(m, type, (heads + (2 * kv_heads)) * head_dim, d_model);
  config.proj_weight = matrix(m, type, d_model, heads * head_dim);
  return config;
}

inline LayerArgs make_call(Memory& m, const LayerConfig& config, int64_t batch, int64_t length,
                           attnc_dtype type = ATTNC_F32) {
  const Shape shape = {1, batch, length, config.proj_weight.rows};
  LayerArgs args;
  args.x = static_cast<float*>(m.normal(type, shape).data);
  args.y = static_cast<float*>(m.poisoned(type, shape).data);
  args.dtype = type;
  args.batch = batch;
  args.length = length;
  return args;
}

}  // namespace attnc::test
