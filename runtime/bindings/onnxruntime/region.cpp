#include "runtime/bindings/onnxruntime/region.h"

#include <algorithm>

#include "runtime/bindings/onnxruntime/operators/step.h"

namespace attnc::ort {
namespace {

/// If the node adds a constant vector to the result of a projection, this is that result.
const Value* biased_by(const Node& node) {
  if (!node.is({"Add"})) return nullptr;
  const size_t bias = node.input(1)->is_constant ? 1 : 0;
  const Value* const other = node.input(1 - bias);
  const bool follows = other->producer && is_projection(*other->producer);
  return follows && node.input(bias)->is_constant_of_rank(1) ? other : nullptr;
}

}  // namespace

Regions::Regions(const Graph& graph) : graph_(graph), owners_(graph.nodes().size()) {}

bool Regions::is_free(const Node& node) const {
  return !node.is_of_another_provider && !owners_[node.index];
}

void Regions::claim(const Region& region) {
  const Nodes& nodes = claimed_.emplace_back(region.nodes);
  for (const Node* node : nodes) owners_[node->index] = &nodes;
}

void Regions::add_before(const Value* operand, bool with_projections, Nodes& nodes) const {
  // Each rule gives the input that its kind of node passes on.
  const auto take = [&](auto rule) {
    const Node* const node = operand->producer;
    const Value* const input = node && is_free(*node) ? rule(*node) : nullptr;
    if (!input) return false;
    nodes.insert(node);
    operand = input;
    return true;
  };
  const auto view = [](const Node& node) {
    return is_move(node) ? node.input(0) : scaled_by(node);
  };
  while (take(view)) continue;
  if (!with_projections) return;
  take(biased_by);
  take([](const Node& node) { return is_projection(node) ? node.input(0) : nullptr; });
  // Gemm takes only a matrix, so each of the three may have its own Reshape of one x.
  take([](const Node& node) {
    const auto is_gemm = [](const Node* user) { return user->is({"Gemm"}); };
    return node.is({"Reshape"}) && is_move(node) &&
                   std::ranges::all_of(users_of(*node.output()), is_gemm)
               ? node.input(0)
               : nullptr;
  });
}

std::vector<const Node*> Regions::after(const Value* result, bool with_projections) const {
  std::vector<const Node*> nodes;
  const auto take = [&](auto accepts) {
    const std::vector<const Node*> users = users_of(*result);
    if (result->is_output || users.size() != 1 || !is_free(*users[0]) || !accepts(*users[0]))
      return false;
    nodes.push_back(users[0]);
    result = users[0]->output();
    return true;
  };
  const auto rearranges = [&](const Node& node) {
    return is_move(node) && node.is({"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Identity"});
  };
  while (take(rearranges)) continue;
  if (with_projections && take(is_projection))
    take([](const Node& node) { return biased_by(node) != nullptr; });
  return nodes;
}

void Regions::drop_shared(const Core& core, Nodes& before) const {
  const auto is_ours = [&](const Node* reader) {
    return before.contains(reader) || std::ranges::count(core.nodes, reader) > 0 ||
           (reader->is({"Shape"}) && is_free(*reader));
  };
  const auto is_shared = [&](const Value* value) {
    return value && (value->is_output || !std::ranges::all_of(value->readers, is_ours));
  };
  // A node's readers come after it, so they are settled first.
  const std::vector<const Node*> last_first(before.rbegin(), before.rend());
  for (const Node* node : last_first) {
    if (std::ranges::any_of(node->outputs, is_shared)) before.erase(node);
  }
}

std::vector<bool> Regions::reached(const Nodes& start, Direction direction) const {
  std::vector<bool> seen(owners_.size());
  std::vector<const Node*> open;
  const auto visit = [&](const Node* node) {
    if (!node || seen[node->index]) return;
    seen[node->index] = true;
    open.push_back(node);
  };
  std::ranges::for_each(start, visit);
  while (!open.empty()) {
    const Node* const node = open.back();
    open.pop_back();
    if (const Nodes* const owner = owners_[node->index]) std::ranges::for_each(*owner, visit);
    for (const Value* value : direction == Direction::forward ? node->outputs : node->inputs) {
      if (!value) continue;
      if (direction == Direction::forward) {
        std::ranges::for_each(value->readers, visit);
      } else {
        visit(value->producer);
      }
    }
  }
  return seen;
}

const Node* Regions::close(Region& region) const {
  for (const Node* node : Nodes(region.nodes)) {
    for (const Value* value : node->outputs) {
      if (!value || value == region.result) continue;
      std::ranges::copy_if(value->readers, std::inserter(region.nodes, region.nodes.end()),
                           [](const Node* reader) { return reader->is({"Shape"}); });
    }
  }
  const std::vector<bool> below = reached(region.nodes, Direction::forward);
  const std::vector<bool> above = reached(region.nodes, Direction::backward);
  for (const Node& node : graph_.nodes()) {
    if (!below[node.index] || !above[node.index]) continue;
    require(is_free(node) || !region.nodes.contains(&node), "{} is already taken", node.name);
    if (region.nodes.insert(&node).second && !(is_free(node) && is_auxiliary(node))) return &node;
  }
  return nullptr;
}

Region Regions::around(const Core& core, bool with_projections) const {
  Nodes before;
  for (const Value* operand : core.operands) add_before(operand, with_projections, before);
  std::vector<const Node*> tail = after(core.result, with_projections);
  while (true) {
    drop_shared(core, before);
    Region region = {before, tail.empty() ? core.result : tail.back()->output()};
    region.nodes.insert(core.nodes.begin(), core.nodes.end());
    region.nodes.insert(tail.begin(), tail.end());
    const Node* const obstacle = close(region);
    if (!obstacle) return region;

    // The obstacle must run after some of the region and before the rest, so one side goes.
    const std::vector<bool> below = reached({obstacle}, Direction::forward);
    const std::vector<bool> above = reached({obstacle}, Direction::backward);
    const auto is_below = [&](const Node* node) { return below[node->index]; };
    if (!tail.empty() && std::ranges::none_of(core.nodes, is_below)) {
      tail.pop_back();
    } else {
      require(std::erase_if(before, [&](const Node* node) { return above[node->index]; }) > 0,
              "{} \"{}\" needs one part of the attention, and another part needs it", obstacle->op,
              obstacle->name);
    }
  }
}

}  // namespace attnc::ort
