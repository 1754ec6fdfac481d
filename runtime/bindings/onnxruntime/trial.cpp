#include "runtime/bindings/onnxruntime/trial.h"

#include <algorithm>

#include "runtime/bindings/onnxruntime/program.h"

namespace attnc::ort {
namespace {

// These are primes, so that no product of them is mistaken for another.
constexpr int64_t kBatch = 3, kLength = 5;

/// Adds the nodes that compute a list of extents, back to the Shapes that they start from.
void add_shape_arithmetic(const Value* value, Nodes& nodes) {
  const Node* const node = value ? value->producer : nullptr;
  if (!node || !value->has_rank_up_to(1) || !is_auxiliary(*node)) return;
  if (!nodes.insert(node).second || node->is({"Shape"})) return;
  for (const Value* input : node->inputs) add_shape_arithmetic(input, nodes);
}

bool has_weights(const Node& node) {
  return (is_projection(node) || node.is({"com.microsoft.Attention"})) &&
         node.input(1)->is_constant_of_rank(2);
}

/// The depth of a projection of this value, or of a Reshape of it.
std::optional<int64_t> depth_of(const Value& value, const Nodes& nodes) {
  for (const Node* reader : value.readers) {
    if (!nodes.contains(reader) || reader->input(0) != &value) continue;
    if (has_weights(*reader))
      return reader->input(1)->constant().extent(reader->integer("transB", 0));
    if (const auto depth =
            reader->is({"Reshape"}) ? depth_of(*reader->output(), nodes) : std::nullopt)
      return depth;
  }
  return std::nullopt;
}

/// An extent that the graph leaves open is taken to be the batch if it is first, or else the
/// length.
Tensor example_of(const Value& value, std::optional<int64_t> depth) {
  Shape shape = value.shape.value_or(Shape(3, -1));
  if (depth && !shape.empty()) shape.back() = *depth;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] >= 0) continue;
    const bool is_tokens = depth && shape.size() == 2;
    shape[axis] = axis > 0 ? kLength : kBatch * (is_tokens ? kLength : 1);
  }
  return Tensor::at(nullptr, value.type, shape);
}

}  // namespace

Trial::Trial(const Region& region) {
  Nodes nodes = region.nodes;
  for (const Value* input : Program::inputs_of(region.nodes)) add_shape_arithmetic(input, nodes);
  const Program program(nodes);
  std::vector<Slot> slots(program.slot_count());
  const auto item_of = [&](const Value& value) -> Item& {
    return slots.at(program.find(value.name).value_or(slots.size())).item;
  };
  const auto reads_the_shape = [&](const Node* reader) {
    return reader->is({"Shape"}) && nodes.contains(reader);
  };
  // Masks are left absent, and so is a constant one, since it would not fit the made-up shapes.
  for (const Value* input : Program::inputs_of(nodes)) {
    const std::optional<int64_t> depth = depth_of(*input, nodes);
    const auto is_weight_of = [&](const Node* reader) { return has_weights(*reader); };
    if (depth || (!input->is_constant && std::ranges::any_of(input->readers, reads_the_shape))) {
      item_of(*input) = example_of(*input, depth);
    } else if (input->is_constant && (input->has_rank_up_to(1) || input->has_one_element() ||
                                      std::ranges::any_of(input->readers, is_weight_of))) {
      item_of(*input) = constants[input] = input->constant();
    }
  }
  program.try_out(slots);
  const auto* const made = std::get_if<Tensor>(&item_of(*region.result));
  if (!made) refuse("its shapes depend on data");
  result = *made;
}

}  // namespace attnc::ort
