#include "runtime/call/layer/pruning.h"

#include "runtime/base/error.h"
#include "runtime/call/layer/head_map.h"

namespace attnc::runtime {

Pruning plan_pruning(const std::vector<int32_t>& stored, std::span<const int32_t> removed,
                     int64_t heads, int64_t kv_heads, int64_t head_dim) {
  require(kv_heads > 0 && kv_heads <= heads, "kv_heads is {}; it must be from 1 to {}", kv_heads,
          heads);
  check_names(removed, heads, "the list to prune");
  std::vector<int32_t> kept = stored;
  for (const int32_t name : removed)
    require(std::erase(kept, name) == 1, "head {} is already pruned", name);
  require(!kept.empty(), "that would prune every head; a layer needs one");

  const HeadSet before(stored, heads / kv_heads);
  const HeadSet after(kept, heads / kv_heads);
  return {kept, before.indices(qkv_axis(head_dim), after),
          before.indices({{Stretch::Per::head, head_dim}}, after)};
}

}  // namespace attnc::runtime
