// A layer's cache on CUDA. Its lengths are on the device too, so a graph can replay a step.
#pragma once

#include "runtime/call/layer/layer_shape.h"
#include "runtime/cuda/layer/memory.h"

namespace attnc::runtime::cuda {

/// Under a window it is a ring, in which each token overwrites one that has left the window.
class Cache {
 public:
  Cache(const Device& device, const LayerShape& shape, int64_t batch, int64_t capacity,
        attnc_dtype type);

  /// Fails unless a layer of this shape, on this device, can use the cache.
  void check(const Device& device, const LayerShape& shape) const;

  // These wait for the device.
  int32_t length(int64_t sequence) const;
  void truncate(int64_t sequence, int64_t to);
  void reorder(std::span<const int32_t> sources);

  int64_t batch() const { return k.shape[kBatch]; }
  int64_t capacity() const { return k.shape[kRow]; }
  /// This is -1 unless the cache is a ring.
  int64_t window() const { return window_; }
  /// The rows that each head has in memory. Those of a ring are a power of two.
  int64_t rows() const { return rows_; }
  Address held() const { return held_.address(); }

  attnc_tensor k{}, v{}, k_scales{}, v_scales{};

 private:
  uint64_t context_;
  std::vector<int32_t> heads_;
  int64_t window_, rows_ = 0;
  size_t sequence_bytes_ = 0;
  DeviceMemory memory_, held_;
};

}  // namespace attnc::runtime::cuda
