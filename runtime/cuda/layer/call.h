// One run of a layer on CUDA, and the workspace that it carves.
#pragma once

#include "runtime/base/arena.h"
#include "runtime/cuda/layer/layer.h"

namespace attnc::runtime::cuda {

class Layer::Call {
 public:
  Call(Arena& arena, const Layer& layer, const attnc_layer_args& args, const Cache* cache);

  void run() const;

 private:
  /// Heads that lie side by side in each row. A cross layer has the keys' rows apart.
  struct Projected {
    Rows queries, keys_and_values;
  };

  bool is_cross() const { return shape_.kind == LayerShape::Kind::cross; }
  /// Whether the projections pass through the `place` kernel.
  bool places() const;
  Projected take_projected(Arena& arena, attnc_dtype type) const;
  attnc_tensor heads_in(const Rows& rows, Range heads, bool of_context = false) const;
  Problem problem_for(const HeadMap::Bundle& bundle) const;

  void check() const;
  void project_inputs() const;
  void append() const;
  void place() const;
  void apply_gates() const;

  const Layer& layer_;
  const LayerShape& shape_;
  const attnc_layer_args& args_;
  const Cache* cache_;
  Rows x_, context_;
  /// Between the products, the activations keep the type of x only if the weights have it too.
  attnc_dtype type_;
  Plan plan_;
  Projected projected_, placed_;
  Rows outputs_, logits_;
  abi::cuda::Token* tokens_;
  int32_t* kv_lengths_;
  std::byte* attention_ = nullptr;
};

}  // namespace attnc::runtime::cuda
