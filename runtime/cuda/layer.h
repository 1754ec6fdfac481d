// The whole layer on CUDA: the QKV product, attention on its result, and the output product.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <string>

#include "runtime/call/layer_shape.h"
#include "runtime/cuda/plan.h"

namespace attnc::runtime::cuda {

[[noreturn]] void refuse_cache();

class Layer {
 public:
  /// Keeps the addresses of the weights, and no copy.
  Layer(const Device& device, const attnc_layer_config& config);

  std::string describe() const { return plan_.describe(); }

  size_t workspace_size(const attnc_layer_args& args) const;
  void run(const attnc_layer_args& args, void* workspace, size_t size) const;

 private:
  struct Activations;

  void project(abi::cuda::ProjectArgs args, const float* input, const float* output, int64_t rows,
               Handle stream) const;

  LayerShape shape_;
  Plan plan_;
  Function project_;
  abi::cuda::ProjectArgs qkv_, proj_;
};

}  // namespace attnc::runtime::cuda
