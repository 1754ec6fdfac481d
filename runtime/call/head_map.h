// Which of a layer's heads there are weights for, which of those run, and in what order.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/base/range.h"

namespace attnc::runtime {

/// Some of a layer's heads, by their *names*: the numbers that they had before any was pruned.
struct HeadSet {
  /// The key heads are those that one of them reads.
  HeadSet(std::vector<int32_t> heads, int64_t group);

  /// The rows of these ascending heads' QKV weight that belong to `some` of them, in its order.
  std::vector<int64_t> qkv_rows(const HeadSet& some, int64_t head_dim) const;
  /// Likewise the columns of the output weight.
  std::vector<int64_t> proj_columns(const HeadSet& some, int64_t head_dim) const;

  std::vector<int32_t> heads, kv_heads;
};

/// Fails unless each of the list is one of `count` heads, and is there once.
void check_names(std::span<const int32_t> list, int64_t count, std::string_view what);

struct HeadMap {
  /// Its heads and key heads have been checked.
  HeadMap(const attnc_layer_config& config, int64_t kv_heads);

  /// Neighbouring live key heads with the same number of readers. Each takes one attention call.
  struct Bundle {
    Range heads, kv_heads;
  };

  HeadSet stored;
  HeadSet live;              ///< Those whose gate is not 0, bundle after bundle.
  std::vector<float> gates;  ///< Of the live heads.
  std::vector<Bundle> bundles;
};

}  // namespace attnc::runtime
