#include "runtime/cpu/layer/packed_weights.h"

#include <cstring>

#include "runtime/base/matrix.h"
#include "runtime/base/tensor.h"
#include "runtime/cpu/layer/activations.h"

namespace attnc::runtime {

template <class Copy>
void PackedWeights::for_each_weight(int64_t width, Copy copy) const {
  const auto walk = [&]<class Element, int64_t kPerWord>() {
    for (int64_t x = 0; x < width; ++x) {
      auto* const first = reinterpret_cast<Element*>(at(x, 0));
      for (int64_t d = 0; d < depth_; ++d)
        copy(first[(d / kPerWord * kPerWord * lanes_) + (d % kPerWord)], x, d);
    }
  };
  if (type_ == ATTNC_F32) walk.template operator()<float, 1>();
  if (type_ == ATTNC_F16) walk.template operator()<uint16_t, 1>();
  if (type_ == ATTNC_BF16) walk.template operator()<uint16_t, 2>();
}

PackedWeights::PackedWeights(const Backend& backend, const attnc_matrix& weight,
                             const std::vector<int64_t>& rows, const std::vector<int64_t>& columns)
    : type_(weight.dtype),
      lanes_(backend.kernels->lanes),
      element_size_(element_size(weight.dtype)),
      depth_(std::ssize(columns)) {
  const int64_t bytes =
      backend.padded(std::ssize(rows)) * strip_depth() * per_word() * element_size_;
  storage_ = allocate(bytes + kCacheLine);
  strips_ = Arena(storage_.get()).take<std::byte>(bytes);
  std::memset(strips_, 0, bytes);
  for_each_weight(std::ssize(rows), [&]<class Element>(Element& packed, int64_t x, int64_t d) {
    packed = static_cast<const Element*>(
        weight.data)[(rows[x] * weight.row_stride) + (columns[d] * weight.column_stride)];
  });
}

PackedWeights PackedWeights::rounded(const Backend& backend, const attnc_matrix& weight,
                                     const std::vector<int64_t>& rows,
                                     const std::vector<int64_t>& columns) {
  const int64_t count = std::ssize(rows);
  const int64_t depth = std::ssize(columns);
  const int64_t size = element_size(weight.dtype);
  std::vector<std::byte> dense(count * depth * size);
  for (int64_t n = 0; n < count * depth; ++n) {
    const int64_t from =
        (rows[n / depth] * weight.row_stride) + (columns[n % depth] * weight.column_stride);
    std::memcpy(&dense[n * size], static_cast<const std::byte*>(weight.data) + (from * size), size);
  }
  const Executor uninterrupted = {1};
  const Buffer scratch = allocate(size_of<Activations>(backend, uninterrupted, count, depth));
  Arena arena(scratch.get());
  const RowView<const float> words =
      Activations(arena, backend, uninterrupted, count, depth)
          .as_words({dense.data(), weight.dtype, depth, depth}, Arithmetic::bf16);
  return {backend,
          {.data = words.data,
           .dtype = ATTNC_BF16,
           .rows = count,
           .columns = depth,
           .row_stride = 2 * words.stride,
           .column_stride = 1},
          every_index(count),
          every_index(depth)};
}

void PackedWeights::unpack(const attnc_tensor& weight, const std::vector<int64_t>& rows,
                           const std::vector<int64_t>& columns) const {
  zero_rows(weight, 0, 0, {0, weight.shape[kRow]});
  for_each_weight(std::ssize(rows), [&]<class Element>(Element& packed, int64_t x, int64_t d) {
    reinterpret_cast<Element*>(row_of(weight, 0, 0, rows[x]))[columns[d]] = packed;
  });
}

}  // namespace attnc::runtime
