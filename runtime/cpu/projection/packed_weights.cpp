#include "runtime/cpu/projection/packed_weights.h"

#include <array>
#include <cstring>

#include "runtime/base/float_mode.h"
#include "runtime/base/matrix.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {

void Gathered::add(const attnc_matrix& matrix, const std::vector<int64_t>& some) {
  const auto* const start = static_cast<const std::byte*>(matrix.data);
  for (const int64_t row : some) {
    rows.push_back({start ? start + (row * matrix.row_stride * element_size(type)) : nullptr,
                    matrix.column_stride});
  }
}

void Gathered::copy_row(int64_t row, void* to) const {
  const auto copy = [&]<class Element>(Element* elements) {
    for (int64_t d = 0; d < std::ssize(columns); ++d) elements[d] = at<Element>(row, d);
  };
  type == ATTNC_F32 ? copy(static_cast<float*>(to)) : copy(static_cast<uint16_t*>(to));
}

Strips::Strips(const Backend& backend, int64_t width, int64_t depth, int64_t per_word,
               int64_t element_size)
    : lanes_(backend.kernels->lanes),
      per_word_(per_word),
      element_size_(element_size),
      strip_depth_(ceil_div(depth, per_word)) {
  const int64_t bytes = backend.padded(width) * strip_depth_ * per_word * element_size;
  storage_ = allocate(bytes + kCacheLine);
  strips_ = Arena(storage_.get()).take<std::byte>(bytes);
  std::memset(strips_, 0, bytes);
}

template <class Copy>
void PackedWeights::for_each_weight(const Gathered& weight, Copy copy) const {
  const int64_t depth = std::ssize(weight.columns);
  const auto walk = [&]<class Element, int64_t kPerWord>() {
    for (int64_t x = 0; x < std::ssize(weight.rows); ++x) {
      auto* const first = reinterpret_cast<Element*>(at(x, 0));
      for (int64_t d = 0; d < depth; ++d)
        copy(first[(d / kPerWord * kPerWord * lanes()) + (d % kPerWord)], x, d);
    }
  };
  if (type_ == ATTNC_F32) walk.template operator()<float, 1>();
  if (type_ == ATTNC_F16) walk.template operator()<uint16_t, 1>();
  if (type_ == ATTNC_BF16) walk.template operator()<uint16_t, 2>();
}

PackedWeights::PackedWeights(const Backend& backend, const Gathered& weight)
    : Strips(backend, std::ssize(weight.rows), std::ssize(weight.columns),
             weight.type == ATTNC_BF16 ? 2 : 1, element_size(weight.type)),
      type_(weight.type) {
  for_each_weight(weight, [&]<class Element>(Element& packed, int64_t x, int64_t d) {
    packed = weight.at<Element>(x, d);
  });
}

void PackedWeights::unpack(const Gathered& weight) const {
  for_each_weight(weight, [&]<class Element>(Element& packed, int64_t x, int64_t d) {
    if (weight.rows[x].first) weight.at<Element>(x, d) = packed;
  });
}

// Weights are to the input as keys are to queries, so they reach their strips by the same kernel.
RoundedWeights::RoundedWeights(const Backend& backend, const Gathered& weight,
                               const Rounding& rounding)
    : Strips(backend, std::ssize(weight.rows),
             round_up(std::ssize(weight.columns), abi::kDepthGroup),
             abi::per_word(rounding.arithmetic()), 4 / abi::per_word(rounding.arithmetic())),
      arithmetic_(rounding.arithmetic()),
      width_(backend.padded(std::ssize(weight.rows))),
      steps_(width_ * ceil_div(std::ssize(weight.columns), rounding.block())),
      offsets_(steps_.size()) {
  const FloatMode mode(FloatMode::kFlushed);
  const int64_t depth = std::ssize(weight.columns);
  std::vector<float> dense(lanes() * depth);
  std::vector<float> words(lanes() * abi::odd_lines(rounding.words_in(rounding.block())));
  std::array<const void*, Rounding::kMostRows> table{};
  Range{0, std::ssize(weight.rows)}.for_pieces(lanes(), [&](Range strip) {
    for (int64_t r = 0; r < strip.size(); ++r) {
      table.at(r) = dense.data() + (r * depth);
      weight.copy_row(strip.begin + r, dense.data() + (r * depth));
    }
    Range{0, depth}.for_pieces(rounding.block(), [&](Range depths) {
      const int64_t count = rounding.words_in(depths.size());
      const int64_t first = (depths.begin / rounding.block() * width_) + strip.begin;
      rounding.round({table.data(), weight.type, strip.size(), depths}, Rounding::Side::weights,
                     {words.data(), abi::odd_lines(count)}, &steps_[first]);
      call(backend.kernels->quantisers[arithmetic_].transpose,
           {words.data(), at(strip.begin, depths.begin), &offsets_[first], 1, i32(count)});
    });
  });
}

}  // namespace attnc::runtime
