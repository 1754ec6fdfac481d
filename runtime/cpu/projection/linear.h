// A projection whose weights are packed once for the generated product.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/base/arena.h"
#include "runtime/base/matrix.h"
#include "runtime/call/layer/layer_shape.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/projection/packed_weights.h"

namespace attnc::runtime {

class Linear {
 public:
  /// Of slices of checked weights, one above another. They all have the same columns.
  Linear(const Backend& backend, const attnc_layer_config& config, std::vector<Slice> slices);

  /// Whether any projection would run in bf16, given that arithmetic and the weights for it.
  static bool may_round(const Backend& backend, Arithmetic permitted);

  /// The fastest arithmetic of these weights that is at least as exact as `permitted`.
  Arithmetic fastest(Arithmetic permitted) const;

  /// output = input * weight^T + bias, where the input is words of `arithmetic`. The two must not
  /// overlap.
  void apply(Arithmetic arithmetic, RowView<const float> input, RowView<float> output, int64_t rows,
             const Executor& executor) const {
    apply(arithmetic, input, output, rows, executor, {0, width_});
  }
  /// Likewise for some of the outputs. It also writes those before them in their first vector.
  void apply(Arithmetic arithmetic, RowView<const float> input, RowView<float> output, int64_t rows,
             const Executor& executor, Range outputs) const {
    outputs.begin = round_down(outputs.begin, kernels_->lanes);
    multiply({arithmetic, input, output, bias_.data(), {0, depth_}, outputs}, rows, executor);
  }

  /// The part of that sum which some columns of an f32 input make, without the bias. Weights may be
  /// read in pairs, so the column before those must hold zeros.
  void apply_part(RowView<const float> input, Range columns, RowView<float> output, int64_t rows,
                  const Executor& executor) const {
    columns.begin = round_down(columns.begin, stored_.per_word());
    multiply({Arithmetic::f32, input, output, zeros_.data(), columns, {0, width_}}, rows, executor);
  }

  /// Undoes the constructor, into those matrices of `outputs` that are present. They are checked,
  /// and their biases are f32.
  void unpack(const attnc_layer_config& outputs) const;

  int64_t width() const { return width_; }
  attnc_dtype type() const { return stored_.type(); }
  bool tuned(Arithmetic arithmetic) const { return kernel(arithmetic).blocking.tuned != 0; }

 private:
  struct Product {
    Arithmetic arithmetic;
    RowView<const float> input;
    RowView<float> output;
    const float* bias;
    Range depths, outputs;
  };

  void multiply(const Product& product, int64_t rows, const Executor& available) const;
  void multiply_block(const Product& product, Range rows, Range columns) const;

  const abi::Projection& kernel(Arithmetic arithmetic) const;

  const abi::TargetKernels* kernels_;
  std::vector<Slice> slices_;
  int64_t depth_, width_;
  PackedWeights stored_;
  std::optional<PackedWeights> rounded_;  // to bf16, if the caller permits that for another type
  std::vector<float> bias_, zeros_;
};

}  // namespace attnc::runtime
