#include "runtime/cuda/layer/cache.h"

#include <bit>

#include "runtime/base/arena.h"
#include "runtime/call/layer/cache_checks.h"

namespace attnc::runtime::cuda {

using abi::cuda::Held;

// Each sequence's tensors are adjacent, so that reordering moves it in one piece.
Cache::Cache(const Device& device, const LayerShape& shape, int64_t batch, int64_t capacity,
             attnc_dtype type)
    : context_(device.context()),
      heads_(shape.map.live.kv_heads),
      window_(shape.window < capacity ? shape.window : -1) {
  check_cache_size(batch, capacity);
  rows_ = window_ < 0 ? capacity : static_cast<int64_t>(std::bit_ceil<uint64_t>(capacity));
  const auto carve = [&](void* memory) {
    Arena arena(memory);
    const auto take = [&](attnc_dtype stored, int64_t width) {
      const int64_t size = element_size(stored);
      attnc_tensor t = attnc_bhsd(arena.take<std::byte>(shape.kv_heads * rows_, width * size),
                                  stored, batch, shape.kv_heads, rows_, width);
      t.shape[kRow] = capacity;
      t.strides[kBatch] = static_cast<int64_t>(sequence_bytes_) / size;
      return t;
    };
    for (attnc_tensor* each : {&k, &v}) *each = take(type, shape.head_dim);
    for (attnc_tensor* each : {&k_scales, &v_scales})
      *each = type == ATTNC_I8 ? take(ATTNC_F32, 1) : attnc_tensor{};
    return arena.required();
  };
  sequence_bytes_ = carve(nullptr);
  Arena all;
  all.take<std::byte>(batch, static_cast<int64_t>(sequence_bytes_));
  memory_ = DeviceMemory(all.required());
  carve(pointer_to(memory_.address()));
  held_ = DeviceMemory(std::vector<Held>(batch));
}

void Cache::check(const Device& device, const LayerShape& shape) const {
  require(context_ == device.context() && heads_ == shape.map.live.kv_heads &&
              k.shape[kColumn] == shape.head_dim,
          "the cache was created for a layer with other heads or gates, or in another context");
  check_cache_window(window_, shape.window);
}

int32_t Cache::length(int64_t sequence) const {
  check_sequence_index(sequence, batch());
  return held_.read<Held>(sequence + 1).back().length;
}

void Cache::truncate(int64_t sequence, int64_t to) {
  check_sequence_index(sequence, batch());
  std::vector<Held> held = held_.read<Held>(sequence + 1);
  check_truncation(sequence, {held.back().dropped, held.back().length}, window_, to);
  held.back() = {i32(to), to == 0 ? 0 : held.back().dropped, held.back().is_long};
  held_.write(held);
}

void Cache::reorder(std::span<const int32_t> sources) {
  check_sources(sources, batch());
  const std::vector<Held> before = held_.read<Held>(batch());
  std::vector<Held> after(batch());
  std::ranges::transform(sources, after.begin(), [&](int32_t b) { return before[b]; });
  memory_.reorder(sources, sequence_bytes_);
  held_.write(after);
}

}  // namespace attnc::runtime::cuda
