// The whole layer on CUDA: the products of the inputs, attention, and the output product.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "runtime/cuda/layer/cache.h"
#include "runtime/cuda/layer/linear.h"
#include "runtime/cuda/plan.h"

namespace attnc::runtime::cuda {

class Layer {
 public:
  /// Keeps the addresses of the weights, and copies the lists of floats to the device.
  Layer(const Device& device, const attnc_layer_config& config);

  std::string describe() const;

  Cache make_cache(int64_t batch, int64_t capacity, attnc_dtype type) const;
  void check(const Cache& cache) const { cache.check(device_, shape_); }

  size_t workspace_size(const attnc_layer_args& args, const Cache* cache) const;
  void run(const attnc_layer_args& args, const Cache* cache, void* workspace, size_t size) const;

 private:
  class Call;

  void take_head_steps(const attnc_layer_config& config);
  /// This loads its kernels, if they are not yet loaded.
  Plan plan(attnc_dtype type, attnc_dtype cache_type) const {
    return {device_, {type, cache_type, shape_.head_dim, shape_.head_dim}, {}};
  }

  Device device_;
  LayerShape shape_;
  std::vector<Linear> inputs_;  // Their outputs lie side by side: queries, keys and values.
  Linear proj_;
  std::optional<Linear> logits_;
  attnc_dtype type_;  // That of all the weights, or f32 if they differ.
  DeviceMemory head_names_, gates_, slopes_, sinks_, q_norm_, k_norm_, turns_;
  abi::cuda::PlaceArgs placing_{};
  int32_t usual_positions_ = INT32_MAX;
  Function append_, place_, gate_;
};

}  // namespace attnc::runtime::cuda
