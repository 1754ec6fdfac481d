#include "runtime/model/files/array.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <new>
#include <utility>

#include "runtime/base/tensor.h"

namespace attnc::model {

int64_t size_of(attnc_dtype dtype) { return dtype == kInt32 ? 4 : runtime::element_size(dtype); }

std::optional<int64_t> byte_count(const std::vector<int64_t>& shape, int64_t element_size) {
  int64_t bytes = element_size;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes)) return std::nullopt;
  }
  return bytes;
}

Array Array::zeros(attnc_dtype dtype, std::vector<int64_t> shape) {
  const std::optional<int64_t> bytes = byte_count(shape, size_of(dtype));
  if (!bytes) throw std::bad_alloc();
  return {dtype, std::move(shape), std::string(*bytes, '\0')};
}

std::string Array::shape_text() const { return fmt::format("[{}]", fmt::join(shape, ", ")); }

attnc_tensor Array::tensor() const {
  std::array<int64_t, 4> full = {1, 1, 1, 1};
  std::ranges::copy_backward(shape, full.end());
  return attnc_bhsd(bytes.data(), dtype, full[0], full[1], full[2], full[3]);
}

}  // namespace attnc::model
