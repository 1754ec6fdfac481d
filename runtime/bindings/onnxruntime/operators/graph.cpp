#include "runtime/bindings/onnxruntime/operators/graph.h"

#include <algorithm>
#include <limits>
#include <type_traits>

namespace attnc::ort {
namespace {

/// How far back a proof about a shape may look.
constexpr int kProofDepth = 8;

bool is_elementwise(const Node& node) {
  return node.is(
      {"Add", "Sub", "Mul", "Div", "Pow", "Where", "Cast", "Sqrt", "Reciprocal", "Tanh"});
}

std::optional<int64_t> proved_rank(const Value& value, int depth) {
  if (value.shape) return std::ssize(*value.shape);
  const Node* const node = value.producer;
  if (!node || depth == 0) return std::nullopt;
  if (const auto order = node->is({"Transpose"}) ? node->integers("perm") : std::nullopt)
    return std::ssize(*order);
  if (node->is({"Reshape"}) && node->input(1)) {
    const std::optional<Shape>& list = node->input(1)->shape;
    if (list && list->size() == 1 && list->front() >= 0) return list->front();
  }
  if (!is_elementwise(*node) && !node->is({"MatMul"})) return std::nullopt;
  int64_t highest = 0;
  for (const Value* input : node->inputs) {
    const std::optional<int64_t> rank = proved_rank(*input, depth - 1);
    if (!rank || (node->is({"MatMul"}) && *rank < 2)) return std::nullopt;
    highest = std::max(highest, *rank);
  }
  return highest;
}

/// An exporter finds the default scale from `shape[-1:]`.
bool is_the_last_extent(const Node& node) {
  const auto number = [&](size_t i) { return node.input(i) ? node.input(i)->number() : 1; };
  return node.is({"Slice"}) && node.input(2) && node.input(0)->producer &&
         node.input(0)->producer->is({"Shape"}) && number(1) == -1 && number(4) == 1 &&
         number(2) >= std::numeric_limits<int32_t>::max();
}

bool is_proved_single(const Value& value, int depth) {
  if (value.shape && std::ranges::count(*value.shape, 1) == std::ssize(*value.shape)) return true;
  const Node* const node = value.producer;
  if (!node || depth == 0) return false;
  const auto is_single = [&](const Value* input) { return is_proved_single(*input, depth - 1); };
  return is_the_last_extent(*node) ||
         (is_elementwise(*node) && std::ranges::all_of(node->inputs, is_single));
}

template <class Kind>
std::optional<Kind> attribute_of(const Node& node, std::string_view name) {
  for (const Ort::ConstOpAttr& attribute : Ort::ConstNode(node.handle).GetAttributes()) {
    if (attribute.GetName() != name) continue;
    Kind value{};
    if constexpr (std::is_same_v<Kind, Shape>) {
      std::vector<int64_t> list;
      Ort::ThrowOnError(attribute.GetValueArray(list));
      value.assign(list.begin(), list.end());
    } else {
      Ort::ThrowOnError(attribute.GetValue(value));
    }
    return value;
  }
  return std::nullopt;
}

}  // namespace

std::optional<int64_t> Value::rank() const { return proved_rank(*this, kProofDepth); }

bool Value::has_one_element() const { return is_proved_single(*this, kProofDepth); }

Tensor Value::constant() const {
  Ort::ConstValue value;
  Ort::ThrowOnError(Ort::ConstValueInfo(handle).GetInitializer(value));
  require(static_cast<const OrtValue*>(value) != nullptr, "{} has no value", name);
  return Tensor::of(value);
}

std::optional<Number> Value::number() const {
  if (!is_constant || !is_known(type) || !has_one_element()) return std::nullopt;
  return numbers_in(constant()).at(0);
}

bool Node::is(std::initializer_list<std::string_view> operators) const {
  return std::ranges::find(operators, op) != operators.end();
}

std::vector<std::string> Node::attributes() const {
  std::vector<std::string> names;
  for (const Ort::ConstOpAttr& attribute : Ort::ConstNode(handle).GetAttributes())
    names.push_back(attribute.GetName());
  return names;
}

int64_t Node::integer(std::string_view attribute, int64_t otherwise) const {
  return attribute_of<int64_t>(*this, attribute).value_or(otherwise);
}

std::optional<float> Node::real(std::string_view attribute) const {
  return attribute_of<float>(*this, attribute);
}

std::optional<Shape> Node::integers(std::string_view attribute) const {
  return attribute_of<Shape>(*this, attribute);
}

std::optional<std::string> Node::text(std::string_view attribute) const {
  return attribute_of<std::string>(*this, attribute);
}

Value* Graph::value_of(Ort::ConstValueInfo info) {
  if (static_cast<const OrtValueInfo*>(info) == nullptr) return nullptr;
  const auto [entry, is_new] = values_.try_emplace(info.GetName());
  Value& value = entry->second;
  if (!is_new) return &value;
  value.name = entry->first;
  value.handle = info;
  value.is_constant = info.IsConstantInitializer();
  value.is_output = info.IsGraphOutput();
  const OrtTypeInfo* described = nullptr;
  if (!Ort::Status(Ort::GetApi().GetValueInfoTypeInfo(info, &described)).IsOK() || !described ||
      Ort::ConstTypeInfo(described).GetONNXType() != ONNX_TYPE_TENSOR)
    return &value;
  const auto tensor = Ort::ConstTypeInfo(described).GetTensorTypeAndShapeInfo();
  value.type = tensor.GetElementType();
  if (tensor.HasShape()) {
    const std::vector<int64_t> shape = tensor.GetShape();
    value.shape.emplace(shape.begin(), shape.end());
  }
  return &value;
}

Graph::Graph(const OrtGraph* graph, std::string_view provider) {
  for (const Ort::ConstNode& theirs : Ort::ConstGraph(graph).GetNodes()) {
    const std::string domain = theirs.GetDomain();
    const char* owner = nullptr;
    Ort::ThrowOnError(Ort::GetApi().Node_GetEpName(theirs, &owner));
    Node& node = nodes_.emplace_back(
        Node{.op = (domain.empty() ? "" : domain + ".") + theirs.GetOperatorType(),
             .name = theirs.GetName(),
             .version = theirs.GetSinceVersion(),
             .index = nodes_.size(),
             .is_of_another_provider = owner && *owner != 0 && owner != provider,
             .handle = theirs});
    for (const auto& list : {theirs.GetInputs(), theirs.GetImplicitInputs()}) {
      for (const Ort::ConstValueInfo& info : list) {
        Value* const value = value_of(info);
        node.inputs.push_back(value);
        if (value) value->readers.push_back(&node);
      }
    }
    for (const Ort::ConstValueInfo& info : theirs.GetOutputs()) {
      Value* const value = value_of(info);
      node.outputs.push_back(value);
      if (value) value->producer = &node;
    }
    if (node.name.empty() && node.output()) node.name = node.output()->name;
  }
}

}  // namespace attnc::ort
