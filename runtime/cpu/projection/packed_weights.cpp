#include "runtime/cpu/projection/packed_weights.h"

#include <cstring>

#include "runtime/base/matrix.h"
#include "runtime/base/tensor.h"
#include "runtime/cpu/projection/activations.h"

namespace attnc::runtime {

void Gathered::add(const attnc_matrix& matrix, const std::vector<int64_t>& some) {
  const auto* const start = static_cast<const std::byte*>(matrix.data);
  for (const int64_t row : some) {
    rows.push_back({start ? start + (row * matrix.row_stride * element_size(type)) : nullptr,
                    matrix.column_stride});
  }
}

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

PackedWeights::PackedWeights(const Backend& backend, const Gathered& weight)
    : type_(weight.type),
      lanes_(backend.kernels->lanes),
      element_size_(element_size(weight.type)),
      depth_(std::ssize(weight.columns)) {
  const int64_t width = std::ssize(weight.rows);
  const int64_t bytes = backend.padded(width) * strip_depth() * per_word() * element_size_;
  storage_ = allocate(bytes + kCacheLine);
  strips_ = Arena(storage_.get()).take<std::byte>(bytes);
  std::memset(strips_, 0, bytes);
  for_each_weight(width, [&]<class Element>(Element& packed, int64_t x, int64_t d) {
    packed = weight.at<Element>(x, d);
  });
}

PackedWeights PackedWeights::rounded(const Backend& backend, const Gathered& weight) {
  const int64_t count = std::ssize(weight.rows);
  const int64_t depth = std::ssize(weight.columns);
  const int64_t size = element_size(weight.type);
  std::vector<std::byte> dense(count * depth * size);
  for (int64_t n = 0; n < count * depth; ++n) {
    const auto [first, step] = weight.rows[n / depth];
    std::memcpy(&dense[n * size],
                static_cast<const std::byte*>(first) + (weight.columns[n % depth] * step * size),
                size);
  }
  const Executor uninterrupted = {1};
  const Buffer scratch = allocate(size_of<Activations>(backend, uninterrupted, count, depth));
  Arena arena(scratch.get());
  const RowView<const float> words =
      Activations(arena, backend, uninterrupted, count, depth)
          .as_words({dense.data(), weight.type, depth, depth}, Arithmetic::bf16);
  Gathered narrow = {ATTNC_BF16, every_index(depth)};
  narrow.add({words.data, ATTNC_BF16, count, depth, 2 * words.stride, 1}, every_index(count));
  return {backend, narrow};
}

void PackedWeights::unpack(const Gathered& weight) const {
  const int64_t width = std::ssize(weight.rows);
  for_each_weight(width, [&]<class Element>(Element& packed, int64_t x, int64_t d) {
    if (weight.rows[x].first) weight.at<Element>(x, d) = packed;
  });
}

}  // namespace attnc::runtime
