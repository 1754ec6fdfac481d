// A projection's weights, laid out as its kernels read them.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/base/arena.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

/// A matrix that is gathered from rows of others, which all have one type.
struct Gathered {
  struct Row {
    const void* first;  ///< Null for a row that nobody wants to have written.
    int64_t step;
  };

  /// Appends some rows of `matrix`.
  void add(const attnc_matrix& matrix, const std::vector<int64_t>& some);

  template <class Element>
  Element& at(int64_t row, int64_t column) const {
    return static_cast<Element*>(
        const_cast<void*>(rows[row].first))[columns[column] * rows[row].step];
  }

  attnc_dtype type;
  std::vector<int64_t> columns;
  std::vector<Row> rows;
};

/// Each strip has one vector of outputs: [strip][depth][lanes]. bf16 is kept in words of two
/// neighbouring depths, so that f32 and bf16 arithmetic can read the same copy.
class PackedWeights {
 public:
  /// The rows are the outputs.
  PackedWeights(const Backend& backend, const Gathered& weight);
  /// Likewise, after rounding to bf16. The library must have that arithmetic.
  static PackedWeights rounded(const Backend& backend, const Gathered& weight);

  /// Undoes the constructor.
  void unpack(const Gathered& weight) const;

  attnc_dtype type() const { return type_; }
  int64_t per_word() const { return type_ == ATTNC_BF16 ? 2 : 1; }
  int64_t strip_depth() const { return ceil_div(depth_, per_word()); }

  std::byte* at(int64_t output, int64_t depth) const {
    const int64_t word = (round_down(output, lanes_) * strip_depth()) +
                         (depth / per_word() * lanes_) + (output % lanes_);
    return strips_ + (((word * per_word()) + (depth % per_word())) * element_size_);
  }

 private:
  /// Calls `copy(packed element, x, d)` for each of `width` outputs and each depth.
  template <class Copy>
  void for_each_weight(int64_t width, Copy copy) const;

  attnc_dtype type_;
  int64_t lanes_, element_size_, depth_;
  Buffer storage_;
  std::byte* strips_;
};

}  // namespace attnc::runtime
