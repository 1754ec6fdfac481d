// What pruning keeps of a layer's weights. Python copies by these indices.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace attnc::runtime {

struct Pruning {
  std::vector<int32_t> kept_heads;
  std::vector<int64_t> qkv_rows, proj_columns;
};

/// `stored` lists the heads that the weights have, ascending. `heads` and `kv_heads` are the counts
/// before any pruning. Fails unless `removed` names stored heads, each once, and leaves one.
Pruning plan_pruning(const std::vector<int32_t>& stored, std::span<const int32_t> removed,
                     int64_t heads, int64_t kv_heads, int64_t head_dim);

}  // namespace attnc::runtime
