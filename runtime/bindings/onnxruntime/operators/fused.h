// The operators that are a whole attention in one node.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <string_view>

#include "runtime/bindings/onnxruntime/operators/step.h"

namespace attnc::ort {

struct FusedOperator {
  std::string_view op;
  /// Refuses a node that has anything which attnc lacks.
  Step (*step)(const Node& node);
  /// How many inputs, from the first, are the queries, keys and values.
  size_t operands;
  /// The node can be in a layer only if this input is constant, and if it has none of a cache's.
  size_t bias;
  size_t first_of_cache, end_of_cache;
};

/// Is null for any other node.
const FusedOperator* find_fused(const Node& node);

Step standard_attention(const Node& node);
Step projecting_attention(const Node& node);
Step multi_head_attention(const Node& node);
Step group_query_attention(const Node& node);

// The rest is what those have in common.

/// A later version of an operator may have more than attnc knows of, which must not be ignored.
struct Understood {
  int version;
  size_t inputs, outputs;
  std::initializer_list<std::string_view> attributes;
  /// These are understood only if they are 0.
  std::initializer_list<std::string_view> zeros;
};
/// It also checks that the inputs which are listed have one real type.
void require_understood(const Node& node, const Understood& understood,
                        std::initializer_list<size_t> reals);

/// From [batch, length, heads * dim] to [batch, heads, length, dim]. Rank 4 passes as it is.
Tensor split_heads(const Tensor& x, int64_t heads);
Tensor join_heads(const Tensor& x);

/// Without a `scale`, it is 1 / sqrt(dim).
Scores scores_of(const Tensor& q, const Tensor& k, std::optional<float> scale, float softcap = 0);

/// Writes the past, if there is one, and then the new tokens.
void concatenate_tokens(const Tensor* past, const Tensor& fresh, const Tensor& present);
/// Returns all the keys or values, and makes them the output `present` if that is wanted.
Tensor with_past(const Frame& frame, size_t past, const Tensor& fresh, size_t present);

}  // namespace attnc::ort
