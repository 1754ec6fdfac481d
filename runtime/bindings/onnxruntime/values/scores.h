// Attention's scores, as the steps that would make them. The matrix itself is not stored.
#pragma once

#include <vector>

#include "runtime/bindings/onnxruntime/values/masking.h"
#include "runtime/bindings/onnxruntime/values/tensor.h"

namespace attnc::ort {

constexpr int64_t kMaxHeadDim = 576;

/// All but the last two extents.
Shape leading(const Tensor& tensor);

/// Each method is exact for any shapes. One whose step attnc cannot express stores the scores.
struct Scores {
  /// These are the scores of ONNX's MatMul of the two.
  static Scores product(const Tensor& queries, const Tensor& transposed_keys);
  /// Given scores become a mask, on queries and keys that are zeros.
  static Scores given(const Tensor& scores, Type type);

  Shape shape() const { return joined(leading(q), {q.extent(-2), k.extent(-2)}); }

  Scores expanded(const Shape& shape) const;
  Scores reshaped(const Shape& shape) const;
  Scores scaled(float by) const;
  Scores with_tanh() const;
  Scores with(Term term) const;

  /// Whether attnc's attention takes these as they are.
  bool fit() const;
  /// A limit on their magnitude before the mask.
  float bound() const;
  /// All of them, in dense f32.
  Tensor stored() const;

  /// [..., queries, dim] and [..., keys, dim]. In an Attention, k may have fewer heads.
  Tensor q, k;
  float scale = 1, softcap = 0;
  std::vector<Term> terms;  ///< Each has the shape of the scores.
};

/// The largest Euclidean norm of a row.
float longest_row(const Tensor& tensor);

}  // namespace attnc::ort
