// A projection whose weights are packed once for the generated product.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "runtime/arena.h"
#include "runtime/dispatch.h"

namespace attnc::runtime {

/// Dense rows of f32.
template <class Float>
struct RowView {
  Float* data;
  int64_t stride;

  Float* operator[](int64_t row) const { return data + (row * stride); }
};

/// Fails unless `m` is a sound matrix of floats with this shape.
void check_matrix(const attnc_matrix& m, std::string_view name, int64_t rows, int64_t columns);

class Linear {
 public:
  /// Output `x` is made by row `source(x)` of the checked weight, and that column of the bias.
  Linear(const Backend& backend, const attnc_matrix& weight, const attnc_matrix& bias,
         const std::function<int64_t(int64_t)>& source = std::identity());

  /// output = input * weight^T + bias. The two must not overlap.
  void apply(RowView<const float> input, RowView<float> output, int64_t rows,
             const Workers& available) const;

  bool tuned() const { return kernel_->blocking.tuned != 0; }

 private:
  void apply_block(RowView<const float> input, RowView<float> output, Range rows,
                   Range columns) const;

  const abi::Projection* kernel_;
  int64_t lanes_, element_size_, depth_, width_;
  Buffer storage_;
  std::byte* strips_;
  std::vector<float> bias_;
};

}  // namespace attnc::runtime
