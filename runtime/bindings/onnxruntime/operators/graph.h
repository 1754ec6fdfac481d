// ONNX Runtime's graph, with its edges in both directions. It lives only while nodes are claimed.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/bindings/onnxruntime/values/tensor.h"

namespace attnc::ort {

struct Node;

struct Value {
  /// These say what the graph proves. An extent that it leaves open is -1.
  std::optional<int64_t> rank() const;
  bool has_rank_up_to(int64_t most) const { return rank().value_or(most + 1) <= most; }
  bool has_one_element() const;
  bool is_constant_of_rank(int64_t wanted) const { return is_constant && rank() == wanted; }

  /// Of a constant. It points into ONNX Runtime's memory.
  Tensor constant() const;
  /// Is absent unless this is a constant with one element.
  std::optional<Number> number() const;

  std::string name;
  Type type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  std::optional<Shape> shape;
  bool is_constant = false, is_output = false;
  const Node* producer = nullptr;
  std::vector<const Node*> readers;  ///< A node is listed once for each time that it reads this.
  const OrtValueInfo* handle = nullptr;
};

struct Node {
  bool is(std::initializer_list<std::string_view> operators) const;

  /// These are null if absent.
  const Value* input(size_t i) const { return i < inputs.size() ? inputs[i] : nullptr; }
  const Value* output(size_t i = 0) const { return i < outputs.size() ? outputs[i] : nullptr; }

  std::vector<std::string> attributes() const;
  int64_t integer(std::string_view attribute, int64_t otherwise) const;
  std::optional<float> real(std::string_view attribute) const;
  std::optional<Shape> integers(std::string_view attribute) const;
  std::optional<std::string> text(std::string_view attribute) const;

  /// An operator outside ONNX's own domain has its domain in front: "com.microsoft.Attention".
  std::string op;
  std::string name;  ///< A node without one goes by its output.
  int version;
  size_t index;  ///< A node comes after those that it reads.
  bool is_of_another_provider;
  /// The values that a node's subgraphs read come after its own inputs.
  std::vector<const Value*> inputs, outputs;
  const OrtNode* handle;
};

class Graph {
 public:
  Graph(const OrtGraph* graph, std::string_view provider);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  const std::deque<Node>& nodes() const { return nodes_; }

 private:
  Value* value_of(Ort::ConstValueInfo info);

  std::deque<Node> nodes_;
  std::unordered_map<std::string, Value> values_;
};

}  // namespace attnc::ort
