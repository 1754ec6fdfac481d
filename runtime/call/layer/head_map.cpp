#include "runtime/call/layer/head_map.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "runtime/base/error.h"

namespace attnc::runtime {
namespace {

std::vector<int32_t> owners(const HeadSet& set, Stretch::Per per) {
  if (per == Stretch::Per::layer) return {0};
  return per == Stretch::Per::head ? set.heads : set.kv_heads;
}

std::vector<int32_t> stored_heads(const attnc_layer_config& config) {
  if (!config.kept_heads) {
    require(config.kept_count == 0, "kept_count is set, but kept_heads is null");
    std::vector<int32_t> all(config.heads);
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  require(config.kept_count > 0 && config.kept_count <= config.heads,
          "kept_heads has {} heads; it must have from 1 to {}", config.kept_count, config.heads);
  const std::span kept(config.kept_heads, config.kept_count);
  check_names(kept, config.heads, "kept_heads");
  require(std::ranges::is_sorted(kept), "kept_heads must be in ascending order");
  return {kept.begin(), kept.end()};
}

}  // namespace

void check_names(std::span<const int32_t> list, int64_t count, std::string_view what) {
  std::vector<bool> seen(count);
  for (const int32_t name : list) {
    require(name >= 0 && name < count, "{} has head {}, but the heads are 0 to {}", what, name,
            count - 1);
    require(!seen[name], "{} has head {} twice", what, name);
    seen[name] = true;
  }
}

HeadSet::HeadSet(std::vector<int32_t> heads, int64_t group) : heads(std::move(heads)) {
  for (const int32_t name : this->heads) {
    if (kv_heads.empty() || kv_heads.back() != name / group) kv_heads.push_back(i32(name / group));
  }
}

WeightAxis qkv_axis(int64_t head_dim) {
  using enum Stretch::Per;
  return {{head, head_dim}, {kv_head, head_dim}, {kv_head, head_dim}};
}

int64_t HeadSet::extent(const WeightAxis& axis) const {
  int64_t total = 0;
  for (const auto& [per, size] : axis) total += std::ssize(owners(*this, per)) * size;
  return total;
}

std::vector<int64_t> HeadSet::indices(const WeightAxis& axis, const HeadSet& some) const {
  std::vector<int64_t> found;
  int64_t first = 0;
  for (const auto& [per, size] : axis) {
    const std::vector<int32_t> all = owners(*this, per);
    for (const int32_t name : owners(some, per)) {
      const int64_t start = first + ((std::ranges::lower_bound(all, name) - all.begin()) * size);
      for (int64_t d = 0; d < size; ++d) found.push_back(start + d);
    }
    first += std::ssize(all) * size;
  }
  return found;
}

HeadMap::HeadMap(const attnc_layer_config& config, int64_t kv_heads)
    : stored(stored_heads(config), config.heads / kv_heads), live({}, 1) {
  const auto gate_of = [&](int32_t name) { return config.gates ? config.gates[name] : 1.0f; };
  std::map<int32_t, std::vector<int32_t>> readers;
  for (const int32_t name : stored.heads) {
    require(std::isfinite(gate_of(name)), "gates[{}] is {}; it must be finite", name,
            gate_of(name));
    if (gate_of(name) != 0) readers[i32(name / (config.heads / kv_heads))].push_back(name);
  }
  std::map<size_t, std::vector<int32_t>> by_readers;
  for (const auto& [kv_head, names] : readers) by_readers[names.size()].push_back(kv_head);

  for (const auto& [count, alike] : by_readers) {
    const int64_t first = std::ssize(live.heads);
    const int64_t first_kv = std::ssize(live.kv_heads);
    for (const int32_t kv_head : alike) {
      live.kv_heads.push_back(kv_head);
      live.heads.insert(live.heads.end(), readers[kv_head].begin(), readers[kv_head].end());
    }
    bundles.push_back({{first, std::ssize(live.heads)}, {first_kv, std::ssize(live.kv_heads)}});
  }
  gates.resize(live.heads.size());
  std::ranges::transform(live.heads, gates.begin(), gate_of);
}

}  // namespace attnc::runtime
