// The operators that give another view of a tensor.
#include <algorithm>
#include <numeric>

#include "runtime/bindings/onnxruntime/operators/step.h"

namespace attnc::ort {
namespace {

/// Early versions of some operators have an attribute where later ones have their second input.
std::optional<Shape> list_in(const Frame& frame, const std::optional<Shape>& attribute) {
  return frame.find(1) ? frame.integers(1) : attribute;
}

Shape reshaped(const Shape& from, Shape to, bool keeps_zeros) {
  for (size_t axis = 0; axis < to.size() && !keeps_zeros; ++axis) {
    if (to[axis] == 0) to[axis] = from[checked_axis(static_cast<int64_t>(axis), std::ssize(from))];
  }
  if (const auto open = std::ranges::find(to, -1); open != to.end()) {
    *open = 1;
    const int64_t others = size_of(to);
    // ONNX Runtime leaves the zeros out of both sizes, so an empty batch can pass.
    const auto without_zeros = [](Shape shape) {
      std::erase(shape, 0);
      return size_of(shape);
    };
    *open = others > 0 ? size_of(from) / others : without_zeros(from) / without_zeros(to);
  }
  return to;
}

Step reshape(const Node& node) {
  return [keeps_zeros = node.integer("allowzero", 0) != 0](const Frame& frame) {
    const Shape shape = reshaped(frame.shape(0), frame.integers(1), keeps_zeros);
    const auto* const scores = frame.find<Scores>(0);
    frame.set(scores ? Item(scores->reshaped(shape)) : frame.tensor(0).reshaped(shape));
  };
}

Step transpose(const Node& node) {
  return [order = node.integers("perm")](const Frame& frame) {
    const Tensor& x = frame.tensor(0);
    Shape reversed(order ? 0 : x.rank());
    std::iota(reversed.rbegin(), reversed.rend(), 0);
    frame.set(x.transposed(order ? *order : reversed));
  };
}

Shape sorted_axes(Shape axes, int64_t rank) {
  for (int64_t& axis : axes) axis = checked_axis(axis, rank);
  std::ranges::sort(axes);
  axes.erase(std::ranges::unique(axes).begin(), axes.end());
  return axes;
}

Step squeeze(const Node& node) {
  return [attribute = node.integers("axes")](const Frame& frame) {
    const Tensor& x = frame.tensor(0);
    const Shape axes = sorted_axes(list_in(frame, attribute).value_or(Shape()), x.rank());
    Shape shape;
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      if (axes.empty() ? x.extent(axis) != 1 : !std::ranges::binary_search(axes, axis))
        shape.push_back(x.extent(axis));
    }
    frame.set(x.reshaped(shape));
  };
}

Step unsqueeze(const Node& node) {
  return [attribute = node.integers("axes")](const Frame& frame) {
    const Tensor& x = frame.tensor(0);
    const Shape axes = list_in(frame, attribute).value_or(Shape());
    const Shape distinct = sorted_axes(axes, x.rank() + std::ssize(axes));
    require(distinct.size() == axes.size(), "the axes {} have a repeat", axes);
    Shape shape = x.shape();
    for (const int64_t axis : distinct) shape.insert(shape.begin() + axis, 1);
    frame.set(x.reshaped(shape));
  };
}

Tensor sliced(const Tensor& x, int64_t axis, int64_t start, int64_t end, int64_t step) {
  require(step != 0, "a slice has a step of 0");
  const int64_t extent = x.extent(axis);
  if (extent == 0) return x;
  const auto place = [&](int64_t index, int64_t lowest) {
    return std::clamp(index < 0 ? index + extent : index, lowest, step > 0 ? extent : extent - 1);
  };
  start = place(start, 0);
  step = std::clamp(step, -extent, extent);
  const int64_t distance = step > 0 ? place(end, 0) - start : start - place(end, -1);
  return x.sliced(axis, start, distance > 0 ? ((distance - 1) / std::abs(step)) + 1 : 0, step);
}

void slice(const Frame& frame) {
  const Shape starts = frame.integers(1);
  const Shape ends = frame.integers(2);
  Shape axes(starts.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (frame.find(3)) axes = frame.integers(3);
  const Shape steps = frame.find(4) ? frame.integers(4) : Shape(starts.size(), 1);
  Tensor x = frame.tensor(0);
  for (size_t i = 0; i < starts.size(); ++i)
    x = sliced(x, axes.at(i), starts[i], ends.at(i), steps.at(i));
  frame.set(x);
}

Step split(const Node& node) {
  return [axis = node.integer("axis", 0), attribute = node.integers("split")](const Frame& frame) {
    const Tensor& x = frame.tensor(0);
    const Shape sizes = list_in(frame, attribute).value_or(Shape());
    const auto parts = static_cast<int64_t>(frame.output_count());
    const int64_t extent = x.extent(axis);
    int64_t first = 0;
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t count =
          sizes.empty() ? std::min((extent + parts - 1) / parts, extent - first) : sizes.at(part);
      frame.set(x.sliced(axis, first, count), part);
      first += count;
    }
    require(first == extent, "parts of {} do not make up {}", sizes, extent);
  };
}

/// It takes one index of any tensor, or any indices of a list.
Step gather(const Node& node) {
  return [attribute = node.integer("axis", 0)](const Frame& frame) {
    const Tensor& x = frame.tensor(0);
    const int64_t axis = checked_axis(attribute, x.rank());
    Shape indices = frame.integers(1);
    for (int64_t& index : indices) {
      require(-x.extent(axis) <= index && index < x.extent(axis), "axis {} of {} has no index {}",
              axis, x.shape(), index);
      if (index < 0) index += x.extent(axis);
    }
    if (frame.tensor(1).rank() == 0) {
      Shape shape = x.shape();
      shape.erase(shape.begin() + axis);
      frame.set(x.sliced(axis, indices[0], 1).reshaped(shape));
      return;
    }
    const List<Number> list = numbers_in(x);
    List<Number> chosen;
    for (const int64_t index : indices) chosen.push_back(list[index]);
    frame.set(tensor_of(chosen, x.type, frame.shape(1)));
  };
}

void expand(const Frame& frame) {
  const Tensor& x = frame.tensor(0);
  frame.set(x.expanded(broadcast(x.shape(), frame.integers(1))));
}

}  // namespace

bool is_move(const Node& node) {
  if (!node.input(0) || !node.output() || !is_known(node.input(0)->type)) return false;
  if (node.is({"Cast"})) return node.output()->type == node.input(0)->type;
  if (node.is({"Gather"})) return node.input(1)->rank() == 0;
  if (node.is({"Slice", "Reshape"})) return node.input(1) != nullptr;
  return node.is({"Identity", "Transpose", "Squeeze", "Unsqueeze", "Split", "Expand"});
}

Step move_step(const Node& node) {
  if (node.is({"Reshape"})) return reshape(node);
  if (node.is({"Transpose"})) return transpose(node);
  if (node.is({"Squeeze"})) return squeeze(node);
  if (node.is({"Unsqueeze"})) return unsqueeze(node);
  if (node.is({"Slice"})) return slice;
  if (node.is({"Split"})) return split(node);
  if (node.is({"Gather"})) return gather(node);
  if (node.is({"Expand"})) return expand;
  return {};
}

}  // namespace attnc::ort
