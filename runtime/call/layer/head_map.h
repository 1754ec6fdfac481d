// Which of a layer's heads there are weights for, which of those run, and in what order.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/base/range.h"

namespace attnc::runtime {

/// A stretch of a weight's rows or columns. It has `size` of them for each head, for each key head,
/// or in all.
struct Stretch {
  enum class Per : uint8_t { head, kv_head, layer };

  Per per;
  int64_t size;
};
using WeightAxis = std::vector<Stretch>;

/// The rows of a QKV weight.
WeightAxis qkv_axis(int64_t head_dim);

/// A subset of a layer's heads. A head's *name* is the index that it had before any pruning.
struct HeadSet {
  /// Includes every key head that one of `heads` reads.
  HeadSet(std::vector<int32_t> heads, int64_t group);

  /// How long the axis is in a weight that has this set.
  int64_t extent(const WeightAxis& axis) const;
  /// Returns the indices along it that belong to the heads `some`, in the order of `some`. This set
  /// must be in ascending order.
  std::vector<int64_t> indices(const WeightAxis& axis, const HeadSet& some) const;

  std::vector<int32_t> heads, kv_heads;
};

/// Fails unless every entry of `list` is from 0 to `count` - 1, and none is repeated.
void check_names(std::span<const int32_t> list, int64_t count, std::string_view what);

struct HeadMap {
  /// The caller must have checked `config.heads` and `kv_heads`.
  HeadMap(const attnc_layer_config& config, int64_t kv_heads);

  /// Adjacent live key heads that each have the same number of query heads. One attention call
  /// computes a bundle.
  struct Bundle {
    Range heads, kv_heads;
  };

  HeadSet stored;
  HeadSet live;              ///< The heads whose gate is not 0, ordered by bundle.
  std::vector<float> gates;  ///< One for each live head.
  std::vector<Bundle> bundles;
};

}  // namespace attnc::runtime
