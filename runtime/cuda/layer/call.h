// One run of a layer on CUDA, and the workspace that it carves.
#pragma once

#include "runtime/base/arena.h"
#include "runtime/cuda/layer/layer.h"

namespace attnc::runtime::cuda {

class Layer::Call {
 public:
  Call(Arena& arena, const Layer& layer, const attnc_layer_args& args, const Cache* cache);

  void check() const;

  // These are for `take_steps`.
  void project_inputs() const;
  void place() const;
  void attend(const HeadMap::Bundle& bundle) const;
  void apply_gates() const;
  void project_output() const;

 private:
  /// Heads that lie side by side in each row. A cross layer has the keys' rows apart.
  struct Projected {
    Rows queries, keys_and_values;
  };

  bool is_cross() const { return shape_.kind == LayerShape::Kind::cross; }
  /// Whether the projections pass through the `place` kernel.
  bool places() const;
  Projected take_projected(Arena& arena, attnc_dtype type) const;
  Problem problem_for(const HeadMap::Bundle& bundle) const;
  void append() const;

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
