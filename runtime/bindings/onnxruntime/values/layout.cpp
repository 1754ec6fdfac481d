#include "runtime/bindings/onnxruntime/values/layout.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include "runtime/bindings/onnxruntime/values/host.h"

namespace attnc::ort {

int64_t size_of(std::span<const int64_t> shape) {
  constexpr int64_t kMost = int64_t{1} << 56;
  int64_t size = 1;
  for (const int64_t extent : shape) {
    require(extent >= 0 && !__builtin_mul_overflow(size, extent, &size) && size <= kMost,
            "no tensor can have the shape {}", shape);
  }
  return size;
}

Shape broadcast(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  Shape both = a;
  auto extent = both.end() - std::ssize(b);
  for (const int64_t other : b) {
    require(other == *extent || other == 1 || *extent == 1, "{} and {} do not broadcast", a, b);
    if (other != 1) *extent = other;
    ++extent;
  }
  return both;
}

Shape joined(Shape first, const Shape& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

int64_t checked_axis(int64_t axis, int64_t rank) {
  require(-rank <= axis && axis < rank, "a tensor of rank {} has no axis {}", rank, axis);
  return axis < 0 ? axis + rank : axis;
}

Layout::Layout(Shape shape) : shape_(std::move(shape)) {
  int64_t stride = size();
  if (stride == 0) return;
  runs_.reserve(shape_.size());
  for (const int64_t extent : shape_) {
    stride /= extent;
    if (extent > 1) runs_.push_back({extent, stride});
  }
}

Layout::Layout(Shape shape, const Shape& strides, int64_t offset)
    : shape_(std::move(shape)), offset_(offset) {
  if (size() == 0) return;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (shape_[axis] > 1) runs_.push_back({shape_[axis], strides[axis]});
  }
}

std::span<const Run> Layout::runs_of(int64_t axis) const {
  if (runs_.empty()) return {};
  auto begin = runs_.begin();
  auto end = begin;
  for (int64_t each = 0; each <= axis; ++each) {
    begin = end;
    for (int64_t covered = 1; covered < shape_[each]; ++end) covered *= end->extent;
  }
  return {begin, end};
}

void Layout::append(int64_t extent, std::span<const Run> runs) {
  shape_.push_back(extent);
  if (extent > 1) runs_.insert(runs_.end(), runs.begin(), runs.end());
}

List<Run> Layout::runs(int64_t first, int64_t last) const {
  List<Run> merged;
  for (int64_t axis = first; axis < last; ++axis) {
    for (const Run& run : runs_of(axis)) {
      if (!merged.empty() && merged.back().stride == run.extent * run.stride) {
        merged.back() = {merged.back().extent * run.extent, run.stride};
      } else {
        merged.push_back(run);
      }
    }
  }
  return merged;
}

bool Layout::is_dense(int64_t first) const {
  const List<Run> all = runs(first, rank());
  return all.empty() || (all.size() == 1 && all[0].stride == 1);
}

bool Layout::repeats(int64_t axis) const {
  return std::ranges::all_of(runs_of(axis), [](const Run& run) { return run.stride == 0; });
}

std::optional<Shape> Layout::strides() const {
  Shape strides(rank());
  for (int64_t axis = 0; axis < rank(); ++axis) {
    const std::span<const Run> own = runs_of(axis);
    if (own.size() > 1) return std::nullopt;
    if (!own.empty()) strides[axis] = own[0].stride;
  }
  return strides;
}

Layout Layout::transposed(const Shape& order) const {
  require(std::ranges::is_permutation(order, std::views::iota(int64_t{0}, rank())),
          "{} is no order of the axes of {}", order, shape_);
  Layout result;
  result.offset_ = offset_;
  for (const int64_t axis : order) result.append(shape_[axis], runs_of(axis));
  return result;
}

Layout Layout::expanded(const Shape& shape) const {
  if (shape == shape_) return *this;
  require(broadcast(shape_, shape) == shape, "{} does not broadcast to {}", shape_, shape);
  if (size_of(shape) == 0) return Layout(shape);
  Layout result;
  result.offset_ = offset_;
  int64_t axis = rank() - std::ssize(shape);
  for (const int64_t extent : shape) {
    const Run repeated = {extent, 0};
    result.append(extent, axis < 0 || shape_[axis] == 1 ? std::span(&repeated, 1) : runs_of(axis));
    ++axis;
  }
  return result;
}

std::optional<Layout> Layout::reshaped(const Shape& shape) const {
  require(size_of(shape) == size(), "{} cannot be reshaped to {}", shape_, shape);
  if (size() == 0) return Layout(shape);
  Layout result;
  result.shape_ = shape;
  result.offset_ = offset_;
  List<Run> left = runs();
  for (int64_t needed : std::views::reverse(shape)) {
    while (needed > 1) {
      Run& run = left.back();
      const int64_t taken = std::min(needed, run.extent);
      if (std::max(needed, run.extent) % taken != 0) return std::nullopt;
      result.runs_.push_back({taken, run.stride});
      needed /= taken;
      run = {run.extent / taken, run.stride * taken};
      if (run.extent == 1) left.pop_back();
    }
  }
  std::ranges::reverse(result.runs_);
  return result;
}

std::optional<Layout> Layout::sliced(int64_t axis, int64_t begin, int64_t count,
                                     int64_t step) const {
  Shape shape = shape_;
  shape.at(axis) = count;
  const auto is_inside = [&](int64_t index) { return 0 <= index && index < shape_[axis]; };
  require(count == 0 || (is_inside(begin) && is_inside(begin + ((count - 1) * step))),
          "axis {} of {} has no {} elements from {}", axis, shape_, count, begin);
  if (size_of(shape) == 0) return Layout(shape);
  if (count == shape_[axis] && step == 1) return *this;
  const std::span<const Run> own = runs_of(axis);
  if (count > 1 && own.size() > 1) return std::nullopt;
  const Run kept = {count, count > 1 ? own[0].stride * step : 0};
  Layout result;
  result.offset_ = offset_ + offset_in(own, begin);
  for (int64_t each = 0; each < rank(); ++each)
    result.append(shape[each], each == axis ? std::span(&kept, 1) : runs_of(each));
  return result;
}

}  // namespace attnc::ort
