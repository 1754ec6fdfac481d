#include "runtime/bindings/onnxruntime/chain.h"

#include <algorithm>
#include <string>

#include "runtime/bindings/onnxruntime/operators/fused.h"
#include "runtime/bindings/onnxruntime/operators/step.h"

namespace attnc::ort {
namespace {

/// How many nodes may lie between the first product and the softmax.
constexpr int kLongestChain = 10;
/// Adding a fill that is this low gives the fill itself, so it is the same as a mask.
constexpr Number kAbsorbing = -1e30;

std::string described(const Node& node) { return fmt::format("{} \"{}\"", node.op, node.name); }

bool multiplies_activations(const Node& node) {
  return is_product(node) || (node.is({"Einsum", "MatMulInteger", "QLinearMatMul"}) &&
                              node.input(1) && !node.input(1)->is_constant);
}

bool is_real_cast(const Node& node) {
  return node.is({"Cast", "Identity"}) && is_real(node.input(0)->type) &&
         is_real(node.output()->type);
}

/// How many nodes lie between a value and the nearest product before it.
int distance_to_product(const Value* value, int most) {
  const Node* const node = value ? value->producer : nullptr;
  if (node && multiplies_activations(*node)) return 0;
  if (!node || most == 0 || is_projection(*node) || node->is({"Shape"})) return kLongestChain + 1;
  int nearest = kLongestChain + 1;
  for (const Value* input : node->inputs)
    nearest = std::min(nearest, 1 + distance_to_product(input, most - 1));
  return nearest;
}

bool leads_to_product(const Value* value, int most) {
  const auto leads = [&](const Node* user) {
    return multiplies_activations(*user) ||
           (most > 0 && !is_projection(*user) && leads_to_product(user->output(), most - 1));
  };
  return value && std::ranges::any_of(users_of(*value), leads);
}

void require_private(const Value& value, std::initializer_list<const Node*> readers) {
  require(!value.is_output, "{} is an output of the graph", value.name);
  const std::vector<const Node*> users = users_of(value);
  for (const Node* user : users) {
    require(std::ranges::count(readers, user) > 0, "{} is also read by {}", value.name,
            described(*user));
  }
  require(users.size() == readers.size(), "{} is read twice", value.name);
}

/// Walks from the softmax back to the product of the queries and the keys.
class ScoreSteps {
 public:
  const Value* input_of(const Node& node) {
    if (is_real_cast(node) || (node.is({"Reshape"}) && is_move(node))) return node.input(0);
    if (const Value* const input = scaled_by(node)) {
      is_scaled_later_ = true;
      return input;
    }
    if (node.is({"Tanh", "Add", "Sub", "Where"}))
      require(!is_capped_later_, "{} comes before a Tanh", described(node));
    if (node.is({"Tanh"})) {
      is_capped_later_ = true;
      return node.input(0);
    }
    if (node.is({"Sub"})) return node.input(0);
    if (node.is({"Add"})) return node.input(is_nearer(node, 1, 0) ? 1 : 0);
    if (node.is({"Where"})) return kept_by(node);
    refuse("attnc lacks {} before the softmax", described(node));
  }

 private:
  static bool is_nearer(const Node& node, size_t a, size_t b) {
    return distance_to_product(node.input(a), kLongestChain) <
           distance_to_product(node.input(b), kLongestChain);
  }

  const Value* kept_by(const Node& node) const {
    const size_t kept = is_nearer(node, 2, 1) ? 2 : 1;
    const Value& fill = *node.input(3 - kept);
    require(fill.number().value_or(0) <= kAbsorbing && fill.has_rank_up_to(2),
            "{} fills with something other than float32's lowest value or -infinity",
            described(node));
    require(!is_scaled_later_, "{} comes before a scale", described(node));
    return node.input(kept);
  }

  bool is_scaled_later_ = false, is_capped_later_ = false;
};

const Node& find_scores(const Node& softmax, Core& core) {
  ScoreSteps steps;
  const Node* reader = &softmax;
  for (const Value* scores = softmax.input(0);; scores = steps.input_of(*reader)) {
    require(scores->producer != nullptr, "the softmax is not of a product");
    require_private(*scores, {reader});
    reader = scores->producer;
    core.nodes.push_back(reader);
    if (is_product(*reader)) return *reader;
  }
}

/// PyTorch's exporters turn a row without keys into zeros, by Where(IsNaN(p), 0, p).
const Node* guard_of(const Value& weights) {
  for (const Node* user : users_of(weights)) {
    if (!user->is({"Where"}) || user->input(2) != &weights) continue;
    const Node* const test = user->input(0)->producer;
    if (test && test->is({"IsNaN"}) && test->input(0) == &weights &&
        user->input(1)->number() == 0 && user->input(1)->has_rank_up_to(2))
      return user;
  }
  return nullptr;
}

const Node& find_weighted_sum(const Node& softmax, Core& core) {
  for (const Value* weights = softmax.output();; weights = core.nodes.back()->output()) {
    if (const Node* const guard = guard_of(*weights)) {
      const Node* const test = guard->input(0)->producer;
      require_private(*weights, {test, guard});
      require_private(*test->output(), {guard});
      core.nodes.insert(core.nodes.end(), {test, guard});
      continue;
    }
    const std::vector<const Node*> users = users_of(*weights);
    const auto is_sum = [&](const Node* user) {
      return is_product(*user) && user->input(0) == weights && user->integer("transA", 0) == 0;
    };
    const auto sum = std::ranges::find_if(users, is_sum);
    require(!users.empty(), "the weights are not multiplied by values");
    const Node* const next = sum == users.end() ? users.front() : *sum;
    require(is_sum(next) || is_real_cast(*next), "attnc lacks {} after the softmax",
            described(*next));
    require_private(*weights, {next});
    core.nodes.push_back(next);
    if (is_sum(next)) return *next;
  }
}

Core chain_at(const Node& softmax) {
  const int64_t axis = softmax.integer("axis", softmax.version < 13 ? 1 : -1);
  const std::optional<int64_t> rank = softmax.input(0)->rank();
  require(axis == -1 || rank, "the softmax is over axis {} of a tensor of unknown rank", axis);
  require(axis == -1 || axis + 1 == rank, "the softmax is over axis {}, and not the last", axis);

  Core core = {{&softmax}};
  const Node& first = find_scores(softmax, core);
  const Node& second = find_weighted_sum(softmax, core);
  core.operands = {first.input(0), first.input(1), second.input(1)};
  core.result = second.output();
  for (const Value* operand : core.operands) {
    require(is_real(operand->type), "{} is not float, float16 or bfloat16", operand->name);
    require(operand->type == core.result->type, "{} has another type than the values",
            operand->name);
    require(!operand->has_rank_up_to(1), "{} is a vector", operand->name);
  }
  if (const std::optional<Shape>& q = first.input(0)->shape; q && first.is({"MatMul"}))
    require(q->back() <= kMaxHeadDim, "its head dimension is {}, above {}", q->back(), kMaxHeadDim);
  return core;
}

}  // namespace

std::vector<const Node*> users_of(const Value& value) {
  std::vector<const Node*> users = value.readers;
  std::erase_if(users, [](const Node* reader) { return reader->is({"Shape"}); });
  return users;
}

const Value* scaled_by(const Node& node) {
  if (!node.is({"Mul", "Div"})) return nullptr;
  if (node.input(1)->has_one_element()) return node.input(0);
  return node.is({"Mul"}) && node.input(0)->has_one_element() ? node.input(1) : nullptr;
}

bool looks_like_attention(const Node& node) {
  constexpr int kNear = 4;
  if (!node.is({"Softmax"})) return node.op.ends_with("Attention");
  return distance_to_product(node.input(0), kNear) <= kNear ||
         leads_to_product(node.output(), kNear);
}

Core core_at(const Node& node) {
  if (node.is({"Softmax"})) return chain_at(node);
  const FusedOperator* const fused = find_fused(node);
  if (!fused) refuse("attnc lacks {}", node.op);
  Core core = {.nodes = {&node}, .result = node.output()};
  require(core.result != nullptr, "it has no result");
  for (size_t i = 0; i < fused->operands; ++i) {
    if (node.input(i)) core.operands.push_back(node.input(i));
  }
  core.may_be_in_a_layer = !node.input(fused->bias) || node.input(fused->bias)->is_constant;
  for (size_t i = fused->first_of_cache; i < fused->end_of_cache; ++i)
    core.may_be_in_a_layer &= node.input(i) == nullptr;
  for (size_t i = 1; i < node.outputs.size(); ++i)
    core.may_be_in_a_layer &= node.output(i) == nullptr;
  return core;
}

}  // namespace attnc::ort
