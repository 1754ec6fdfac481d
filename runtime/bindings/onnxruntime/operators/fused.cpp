#include "runtime/bindings/onnxruntime/operators/fused.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace attnc::ort {

const FusedOperator* find_fused(const Node& node) {
  static constexpr std::array<FusedOperator, 4> kOperators = {
      {{"Attention", standard_attention, 3, Frame::kAbsent, 4, 7},
       {"com.microsoft.Attention", projecting_attention, 0, 2, 4, 5},
       {"com.microsoft.MultiHeadAttention", multi_head_attention, 3, 3, 6, 8},
       {"com.microsoft.GroupQueryAttention", group_query_attention, 3, Frame::kAbsent, 3, 7}}};
  const auto* const found = std::ranges::find(kOperators, node.op, &FusedOperator::op);
  return found == kOperators.end() ? nullptr : found;
}

void require_understood(const Node& node, const Understood& understood,
                        std::initializer_list<size_t> reals) {
  require(node.version <= understood.version, "attnc lacks version {} of {}", node.version,
          node.op);
  for (size_t i = understood.inputs; i < node.inputs.size(); ++i) {
    if (node.input(i)) refuse("attnc lacks its input {}, {}", i, node.input(i)->name);
  }
  for (size_t i = understood.outputs; i < node.outputs.size(); ++i) {
    if (node.output(i)) refuse("attnc lacks its output {}, {}", i, node.output(i)->name);
  }
  for (const std::string& name : node.attributes()) {
    const bool is_off =
        std::ranges::count(understood.zeros, name) > 0 && node.integer(name, 0) == 0;
    require(is_off || std::ranges::count(understood.attributes, name) > 0,
            "attnc lacks its attribute {}", name);
  }
  const Type type = node.input(0)->type;
  require(is_real(type), "its type is not float, float16 or bfloat16");
  for (const size_t i : reals) {
    const Value* const input = node.input(i);
    if (input && input->type != type) refuse("{} has another type than the queries", input->name);
  }
}

Tensor split_heads(const Tensor& x, int64_t heads) {
  if (x.rank() == 4) return x;
  require(x.rank() == 3 && heads > 0 && x.extent(2) % heads == 0,
          "a tensor of shape {} does not have {} heads", x.shape(), heads);
  return x.reshaped({x.extent(0), x.extent(1), heads, x.extent(2) / heads}).swapped(1, 2);
}

Tensor join_heads(const Tensor& x) {
  return x.swapped(1, 2).reshaped({x.extent(0), x.extent(2), x.extent(1) * x.extent(3)});
}

Scores scores_of(const Tensor& q, const Tensor& k, std::optional<float> scale, float softcap) {
  return {q, k, scale.value_or(1 / std::sqrt(static_cast<float>(q.extent(-1)))),
          std::max(softcap, 0.0f)};
}

void concatenate_tokens(const Tensor* past, const Tensor& fresh, const Tensor& present) {
  const int64_t old = present.extent(2) - fresh.extent(2);
  if (past) copy(*past, present.sliced(2, 0, old));
  copy(fresh, present.sliced(2, old, fresh.extent(2)));
}

Tensor with_past(const Frame& frame, size_t past, const Tensor& fresh, size_t present) {
  const Tensor* const old = frame.find(past);
  if (!old && !frame.wants(present)) return fresh;
  Shape shape = fresh.shape();
  if (old) shape[2] += old->extent(2);
  Tensor all = frame.make(present, fresh.type, shape);
  concatenate_tokens(old, fresh, all);
  return all;
}

}  // namespace attnc::ort
