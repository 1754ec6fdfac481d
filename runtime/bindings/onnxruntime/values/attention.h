// One call of attnc's attention, put off until its result is needed.
#pragma once

#include <optional>

#include "runtime/bindings/onnxruntime/values/masking.h"
#include "runtime/bindings/onnxruntime/values/scores.h"
#include "runtime/bindings/onnxruntime/values/tensor.h"

namespace attnc::ort {

/// Its tensors are all [batch, heads, length, dim].
class Attention : public Source {
 public:
  /// Checks the shapes, and broadcasts the terms.
  Attention(Scores given, Tensor values, Band band, std::optional<Tensor> sinks = {});

  /// The result is stored token by token, as the projection after it would like.
  Tensor result() const;
  Layout layout() const;

  void write(void* to) const override;
  /// These write a dense [batch, heads, queries, ...].
  void write_by_head(void* to) const;
  void write_weights(void* to) const;
  /// In f32, with -infinity outside the band.
  Tensor logits() const;

  Scores scores;
  Tensor v;
  Band band;
  std::optional<Tensor> sinks;

 private:
  Shape shape() const { return joined(leading(scores.q), {scores.q.extent(2), v.extent(3)}); }
  void write_to(const Tensor& out) const;
  template <class Use>
  void with_arguments(Use use) const;
};

/// ONNX's MatMul of the softmax of some scores, and of values, in any rank.
Tensor weighted_sum(const Scores& scores, const Tensor& values);

}  // namespace attnc::ort
