// Proves that a Softmax is the middle of an attention.
#pragma once

#include <vector>

#include "runtime/bindings/onnxruntime/operators/graph.h"

namespace attnc::ort {

/// The nodes of one attention that must all be claimed, or none.
struct Core {
  std::vector<const Node*> nodes;
  std::vector<const Value*> operands;  ///< The queries, keys and values.
  const Value* result;
  bool may_be_in_a_layer = true;
};

/// Whether a user would expect attnc either to take the node, or to say why not.
bool looks_like_attention(const Node& node);

/// Refuses, with the reason, unless attnc computes exactly these nodes.
Core core_at(const Node& node);

/// The readers that need more of a value than its shape.
std::vector<const Node*> users_of(const Value& value);

/// If the node multiplies or divides by one number, this is its other input. Otherwise it is null.
const Value* scaled_by(const Node& node);

}  // namespace attnc::ort
