// A projection whose weights are packed once for the generated product.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <vector>

#include "runtime/base/arena.h"
#include "runtime/base/matrix.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

class Linear {
 public:
  /// Of these rows and columns of a checked weight. Its rows are the bias's columns.
  Linear(const Backend& backend, const attnc_matrix& weight, const attnc_matrix& bias,
         const std::vector<int64_t>& rows, const std::vector<int64_t>& columns);

  /// output = input * weight^T + bias. The two must not overlap.
  void apply(RowView<const float> input, RowView<float> output, int64_t rows,
             const Executor& executor) const {
    multiply({input, output, bias_.data(), {0, depth_}}, rows, executor);
  }

  /// The part of that sum which some columns of the input make, without the bias.
  void apply_part(RowView<const float> input, Range columns, RowView<float> output, int64_t rows,
                  const Executor& executor) const {
    multiply({input, output, zeros_.data(), columns}, rows, executor);
  }

  /// Undoes the constructor, given the same rows and columns, and zeroes the other entries. Each
  /// output is checked or absent. The weight has `type()`, and the bias is f32.
  void unpack(const attnc_tensor& weight, const attnc_tensor& bias,
              const std::vector<int64_t>& rows, const std::vector<int64_t>& columns) const;

  attnc_dtype type() const { return type_; }
  bool tuned() const { return kernel_->blocking.tuned != 0; }

 private:
  struct Product {
    RowView<const float> input;
    RowView<float> output;
    const float* bias;
    Range depths;
  };

  void multiply(const Product& product, int64_t rows, const Executor& available) const;
  void multiply_block(const Product& product, Range rows, Range columns) const;

  const abi::Projection* kernel_;
  attnc_dtype type_;
  int64_t lanes_, element_size_, depth_, width_;
  Buffer storage_;
  std::byte* strips_;
  std::vector<float> bias_, zeros_;
};

}  // namespace attnc::runtime
