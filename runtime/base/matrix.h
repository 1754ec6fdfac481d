// Two-dimensional arrays: a layer's weights and its activations.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <string_view>
#include <vector>

namespace attnc::runtime {

/// A view of contiguous rows that start `stride` elements apart.
template <class Float>
struct RowView {
  Float* data;
  int64_t stride;

  Float* operator[](int64_t row) const { return data + (row * stride); }

  /// The view that starts at this column and row.
  RowView from(int64_t column, int64_t row = 0) const { return {(*this)[row] + column, stride}; }
};

/// Fails unless `m` is a valid matrix of floats with this shape.
void check_matrix(const attnc_matrix& m, std::string_view name, int64_t rows, int64_t columns);

/// Returns the indices from 0 to `count` - 1, which select every row or column.
std::vector<int64_t> every_index(int64_t count);

}  // namespace attnc::runtime
