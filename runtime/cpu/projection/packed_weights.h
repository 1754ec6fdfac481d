// A projection's weights, laid out as its kernels read them.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/base/arena.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/projection/rounding.h"
#include "runtime/cpu/tiles/lookahead.h"

namespace attnc::runtime {

/// A matrix that is gathered from rows of others, which all have one type.
struct Gathered {
  struct Row {
    const void* first;  ///< Null for a row that nobody wants to have written.
    int64_t step;
  };

  /// Appends some rows of `matrix`.
  void add(const attnc_matrix& matrix, const std::vector<int64_t>& some);

  void copy_row(int64_t row, void* to) const;

  template <class Element>
  Element& at(int64_t row, int64_t column) const {
    return static_cast<Element*>(
        const_cast<void*>(rows[row].first))[columns[column] * rows[row].step];
  }

  attnc_dtype type;
  std::vector<int64_t> columns;
  std::vector<Row> rows;
};

/// Each strip has one vector of outputs: [strip][depth][lanes], where an entry is a word of
/// neighbouring depths, or one f16.
class Strips {
 public:
  int64_t per_word() const { return per_word_; }
  int64_t strip_depth() const { return strip_depth_; }

  std::byte* at(int64_t output, int64_t depth) const {
    const int64_t word = (round_down(output, lanes_) * strip_depth_) +
                         (depth / per_word_ * lanes_) + (output % lanes_);
    return strips_ + (((word * per_word_) + (depth % per_word_)) * element_size_);
  }

  /// The memory of a block, whose first output starts a strip.
  Lookahead::Run run_of(Range outputs, Range depths) const {
    const int64_t step = lanes_ * per_word_ * element_size_;
    return {at(outputs.begin, depths.begin), ceil_div(outputs.size(), lanes_), strip_depth_ * step,
            ceil_div(depths.size(), per_word_) * step};
  }

 protected:
  /// They start as zeros.
  Strips(const Backend& backend, int64_t width, int64_t depth, int64_t per_word,
         int64_t element_size);

  int64_t lanes() const { return lanes_; }

 private:
  int64_t lanes_, per_word_, element_size_, strip_depth_;
  Buffer storage_;
  std::byte* strips_;
};

/// The weights' own bits. bf16 is kept in words, so that f32 and bf16 arithmetic can read the same
/// copy.
class PackedWeights : public Strips {
 public:
  /// The rows are the outputs.
  PackedWeights(const Backend& backend, const Gathered& weight);

  /// Undoes the constructor.
  void unpack(const Gathered& weight) const;

  attnc_dtype type() const { return type_; }

 private:
  /// Calls `copy(packed element, x, d)` for each output and each depth of `weight`.
  template <class Copy>
  void for_each_weight(const Gathered& weight, Copy copy) const;

  attnc_dtype type_;
};

/// A second copy, in a narrow arithmetic. Nothing is ever unpacked from it.
class RoundedWeights : public Strips {
 public:
  RoundedWeights(const Backend& backend, const Gathered& weight, const Rounding& rounding);

  Arithmetic arithmetic() const { return arithmetic_; }

  /// These have an entry for each output, in one block of depth. See abi::ProjectArgs.
  const float* steps(int64_t block) const { return &steps_[block * width_]; }
  const int32_t* offsets(int64_t block) const { return &offsets_[block * width_]; }

 private:
  Arithmetic arithmetic_;
  int64_t width_;  // in whole strips
  std::vector<float> steps_;
  std::vector<int32_t> offsets_;
};

}  // namespace attnc::runtime
