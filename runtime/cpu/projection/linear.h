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
#include "runtime/cpu/projection/activations.h"
#include "runtime/cpu/projection/packed_weights.h"

namespace attnc::runtime {

class Linear {
 public:
  /// Of slices of checked weights, one above another. They all have the same columns.
  Linear(const Backend& backend, const attnc_layer_config& config, std::vector<Slice> slices);

  /// The fastest arithmetic with a projection that is at least as exact as `permitted`.
  static Arithmetic offered(const abi::TargetKernels& kernels, Arithmetic permitted);

  /// The same, unless these weights have no copy for it. It is then f32.
  Arithmetic fastest(Arithmetic permitted) const;

  Rounding rounding(Arithmetic arithmetic) const {
    return {*kernels_, arithmetic, depth_, kernel(arithmetic).blocking.depth_block};
  }

  /// output = input * weight^T + bias, where the input is words of `arithmetic`. The two must not
  /// overlap.
  void apply(Arithmetic arithmetic, const Activations::Words& input, RowView<float> output,
             int64_t rows, const Executor& executor) const {
    apply(arithmetic, input, output, rows, executor, {0, width_});
  }
  /// Likewise for some of the outputs. It also writes those before them in their first vector.
  void apply(Arithmetic arithmetic, const Activations::Words& input, RowView<float> output,
             int64_t rows, const Executor& executor, Range outputs) const {
    outputs.begin = round_down(outputs.begin, kernels_->lanes);
    multiply({arithmetic, input, output, bias_.data(), {0, depth_}, outputs}, rows, executor);
  }

  /// The part of that sum which some columns of an f32 input make, without the bias. Weights may be
  /// read in pairs, so the column before those must hold zeros.
  void apply_part(RowView<const float> input, Range columns, RowView<float> output, int64_t rows,
                  const Executor& executor) const {
    columns.begin = round_down(columns.begin, stored_.per_word());
    multiply({Arithmetic::f32, {input}, output, zeros_.data(), columns, {0, width_}}, rows,
             executor);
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
    Activations::Words input;
    RowView<float> output;
    const float* bias;
    Range depths, outputs;
  };

  void multiply(const Product& product, int64_t rows, const Executor& available) const;
  /// It prefetches each block of weights during the one before, and so some of `next_columns`.
  void multiply_block(const Product& product, Range rows, Range columns, Range next_columns) const;

  const abi::Projection& kernel(Arithmetic arithmetic) const;
  /// The rounded weights, if they are in this arithmetic.
  const RoundedWeights* copy_for(Arithmetic arithmetic) const {
    return rounded_ && rounded_->arithmetic() == arithmetic ? &*rounded_ : nullptr;
  }

  const abi::TargetKernels* kernels_;
  std::vector<Slice> slices_;
  int64_t depth_, width_;
  PackedWeights stored_;
  std::optional<RoundedWeights> rounded_;  // if the caller permits an arithmetic that needs it
  std::vector<float> bias_, zeros_;
};

}  // namespace attnc::runtime
