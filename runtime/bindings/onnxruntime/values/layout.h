// Where the elements of a tensor lie, so that reshaping, transposing or repeating it moves nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "runtime/bindings/onnxruntime/values/list.h"

namespace attnc::ort {

using Shape = List<int64_t>;

int64_t size_of(std::span<const int64_t> shape);
/// Follows NumPy's rule.
Shape broadcast(const Shape& a, const Shape& b);
Shape joined(Shape first, const Shape& second);
/// Checks an axis, and counts a negative one from the end.
int64_t checked_axis(int64_t axis, int64_t rank);

/// Evenly spaced elements.
struct Run {
  bool operator==(const Run&) const = default;

  int64_t extent, stride;
};

/// The offset of the `index`th element of some runs, of which the first is the outermost.
inline int64_t offset_in(std::span<const Run> runs, int64_t index) {
  int64_t offset = 0;
  for (; runs.size() > 1; runs = runs.first(runs.size() - 1)) {
    offset += index % runs.back().extent * runs.back().stride;
    index /= runs.back().extent;
  }
  return runs.empty() ? 0 : offset + (index * runs.front().stride);
}

/// An axis is a list of runs, and not one stride. So an exporter may join the batch and the heads
/// of a transposed tensor, or repeat each key head, and the result is still a view.
class Layout {
 public:
  /// A dense one.
  explicit Layout(Shape shape = {});
  Layout(Shape shape, const Shape& strides, int64_t offset);
  bool operator==(const Layout&) const = default;

  const Shape& shape() const { return shape_; }
  int64_t rank() const { return std::ssize(shape_); }
  int64_t size() const { return size_of(shape_); }
  int64_t offset() const { return offset_; }

  /// The fewest runs that walk the axes from `first` up to `last`. None has an extent of 1.
  List<Run> runs(int64_t first, int64_t last) const;
  List<Run> runs(int64_t axis) const { return runs(axis, axis + 1); }
  List<Run> runs() const { return runs(0, rank()); }

  /// Whether the axes from `first` on fill a block of memory in order.
  bool is_dense(int64_t first = 0) const;
  /// Whether every index of the axis gives the same elements.
  bool repeats(int64_t axis) const;
  /// Is absent if an axis has several runs. An axis of extent 1 has a stride of 0.
  std::optional<Shape> strides() const;

  Layout transposed(const Shape& order) const;
  Layout expanded(const Shape& shape) const;
  /// These are absent if the result is no view.
  std::optional<Layout> reshaped(const Shape& shape) const;
  std::optional<Layout> sliced(int64_t axis, int64_t begin, int64_t count, int64_t step) const;

 private:
  std::span<const Run> runs_of(int64_t axis) const;
  void append(int64_t extent, std::span<const Run> runs);

  Shape shape_;
  List<Run> runs_;  // of every axis in turn; an empty tensor has none
  int64_t offset_ = 0;
};

}  // namespace attnc::ort
