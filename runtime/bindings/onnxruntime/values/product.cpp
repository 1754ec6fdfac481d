#include "runtime/bindings/onnxruntime/values/product.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace attnc::ort {
namespace {

/// The two tensors may be the same.
void add_to_rows(const Tensor& from, const Tensor& bias, const Tensor& to) {
  const Tensor floats = bias.as_floats();
  const auto* const added = reinterpret_cast<const float*>(floats.data());
  const Rows source(from);
  const Rows target(to);
  in_parallel(source.count(), source.width(), [&](int64_t begin, int64_t end) {
    std::vector<float> row(source.width());
    for (int64_t r = begin; r < end; ++r) {
      source.load(r, row.data());
      std::ranges::transform(row, std::span(added, row.size()), row.begin(), std::plus());
      target.store(r, row.data());
    }
  });
}

}  // namespace

Projected::Projected(Tensor x, Tensor weight, std::optional<Tensor> bias)
    : x(std::move(x)), weight(std::move(weight)), bias(std::move(bias)) {}

void Projected::write(void* to) const {
  const int64_t rows = size_of(std::span(x.shape()).first(x.rank() - 1));
  const Tensor result = Tensor::at(to, x.type, {rows, weight.extent(1)});
  const Tensor sums = x.type == kF32 ? result : Tensor::allocated(kF32, result.shape());
  std::shared_ptr<const Projection> packed = weight.storage->packed;
  if (!packed) {
    const Tensor plain =
        weight.factor == 1 && weight.layout.strides() ? weight : weight.as_floats();
    packed = std::make_shared<Projection>(as_weight(plain), current_options());
  }
  const Tensor floats = x.as_floats();
  packed->run(reinterpret_cast<const float*>(floats.data()), reinterpret_cast<float*>(sums.data()),
              rows);
  if (bias) {
    add_to_rows(sums, *bias, result);
  } else if (x.type != kF32) {
    copy(sums, result);
  }
}

Tensor project(const Tensor& x, const Tensor& weight) {
  require(weight.rank() == 2 && x.extent(-1) == weight.extent(0), "{} cannot be multiplied by {}",
          x.shape(), weight.shape());
  Shape shape = x.shape();
  shape.back() = weight.extent(1);
  return Tensor::pending(std::make_shared<Projected>(x, weight, std::nullopt), x.type, shape);
}

Tensor with_bias(const Tensor& rows, const Tensor& bias) {
  require(bias.shape() == Shape{rows.extent(-1)}, "a bias of shape {} does not fit rows of {}",
          bias.shape(), rows.extent(-1));
  const auto* const product = rows.source<Projected>();
  if (product && !product->bias && rows.is_whole() && bias.size() == product->weight.extent(1)) {
    return Tensor::pending(std::make_shared<Projected>(product->x, product->weight, bias),
                           rows.type, rows.shape());
  }
  Tensor result = Tensor::allocated(rows.type, rows.shape());
  add_to_rows(rows, bias, result);
  return result;
}

attnc_matrix as_weight(const Tensor& matrix) {
  const attnc_tensor t = matrix.reshaped(joined({1}, joined(matrix.shape(), {1}))).view();
  return {t.data, t.dtype, t.shape[2], t.shape[1], t.strides[2], t.strides[1]};
}

}  // namespace attnc::ort
