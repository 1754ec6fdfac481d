// Products with a matrix.
#pragma once

#include <optional>

#include "runtime/bindings/onnxruntime/values/tensor.h"

namespace attnc::ort {

/// x * weight + bias. It is seldom written, since a layer takes its place.
struct Projected : Source {
  Projected(Tensor x, Tensor weight, std::optional<Tensor> bias);
  void write(void* to) const override;

  Tensor x;                    ///< [..., depth]
  Tensor weight;               ///< [depth, width]
  std::optional<Tensor> bias;  ///< [width]
};

Tensor project(const Tensor& x, const Tensor& weight);
/// Adds a vector to each row. A pending product stays pending.
Tensor with_bias(const Tensor& rows, const Tensor& bias);

/// A [depth, width] matrix as attnc takes weights, with a row for each output.
attnc_matrix as_weight(const Tensor& matrix);

}  // namespace attnc::ort
