// Runs a pending projection of a pending attention of pending projections as one of attnc's layers.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "runtime/bindings/onnxruntime/values/attention.h"
#include "runtime/bindings/onnxruntime/values/product.h"

namespace attnc::ort {

/// What of a layer depends on the shapes of a run. The graph fixes the rest.
struct LayerForm {
  bool operator==(const LayerForm&) const = default;

  int64_t heads, kv_heads, dim;
  std::array<int64_t, 3> columns;  ///< Where q, k and v start in their matrices.
  float scale, softcap;
  bool cross;
};

class WholeLayer {
 public:
  /// Packs the weights of `example`, which needs no other data. Refuses one that is no layer.
  WholeLayer(const Tensor& example, const Options& options);

  /// Writes nothing, and returns false, if the shapes of this run give `result` another form.
  bool write(const Tensor& result, void* to) const;

  /// For such a run, this unpacks the constant that was in `storage`. It is null for any other.
  std::shared_ptr<const Source> source_of(const Storage* storage) const;

 private:
  class Unpacked;
  struct Parts;
  static std::optional<Parts> parts_of(const Tensor& result);

  /// The matrix of q, k, v or the output, without its data.
  struct Matrix {
    const Storage* storage;
    Type type;
    Layout layout;
  };

  /// No head of a projection of x is longer than `gain * |x| + offset`.
  struct Stretch {
    float gain, offset;
  };
  static Stretch stretch_of(const Tensor& matrix, const std::optional<Tensor>& bias, int64_t dim);

  int64_t width_of(size_t part) const;

  LayerForm form_{};
  std::array<Matrix, 4> matrices_;
  std::array<Stretch, 2> stretches_{};  // of queries and of keys
  std::unique_ptr<Layer> layer_;
};

}  // namespace attnc::ort
