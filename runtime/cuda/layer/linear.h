// One of a layer's projections on CUDA. It reads the caller's weights where they lie.
#pragma once

#include "runtime/call/layer/layer_shape.h"
#include "runtime/cuda/layer/memory.h"

namespace attnc::runtime::cuda {

/// Rows of activations on the device, which start `stride` elements apart.
struct Rows {
  int64_t pitch() const { return stride * element_size(type); }
  Rows from(int64_t column) const {
    return {data + (column * element_size(type)), type, stride, count};
  }

  Address data;
  attnc_dtype type;
  int64_t stride, count;
};

/// Views rows that each hold one token's heads as [batch, heads, length, dim].
inline attnc_tensor heads_in(const Rows& rows, int64_t batch, int64_t length, Range heads,
                             int64_t dim) {
  return {pointer_to(rows.from(heads.begin * dim).data),
          rows.type,
          {batch, heads.size(), length, dim},
          {length * rows.stride, dim, rows.stride, 1}};
}

class Linear {
 public:
  /// Takes the part of a role's weight that belongs to the live heads.
  Linear(const Device& device, const attnc_layer_config& config, const LayerShape& shape,
         Role role);

  attnc_dtype type() const { return type_; }
  int64_t width() const { return args_.width; }
  bool has_tensor_cores() const { return static_cast<bool>(few_); }

  /// The output is f32, or of the input's type.
  void apply(const Rows& input, const Rows& output, Handle stream) const;

 private:
  const Function& kernel_for(const Rows& input, const Rows& output) const;

  attnc_dtype type_;
  DeviceMemory rows_, columns_;
  abi::cuda::ProjectArgs args_{};
  Function plain_, many_, few_;
};

}  // namespace attnc::runtime::cuda
