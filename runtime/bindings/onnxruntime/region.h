// Grows the core of an attention into the largest set of nodes that can become one.
#pragma once

#include <set>
#include <vector>

#include "runtime/bindings/onnxruntime/chain.h"
#include "runtime/bindings/onnxruntime/operators/graph.h"

namespace attnc::ort {

struct InOrder {
  bool operator()(const Node* a, const Node* b) const { return a->index < b->index; }
};
using Nodes = std::set<const Node*, InOrder>;

struct Region {
  Nodes nodes;
  const Value* result;
};

/// The regions of one graph. No path leaves a region and comes back to it, even through others.
class Regions {
 public:
  explicit Regions(const Graph& graph);

  /// Adds the moves and scales around the core, and if asked the projections beyond those. It
  /// stops at a value that something else needs.
  Region around(const Core& core, bool with_projections) const;
  void claim(const Region& region);

 private:
  enum class Direction : uint8_t { forward, backward };

  bool is_free(const Node& node) const;
  void add_before(const Value* operand, bool with_projections, Nodes& nodes) const;
  std::vector<const Node*> after(const Value* result, bool with_projections) const;
  void drop_shared(const Core& core, Nodes& before) const;
  /// Says for each node whether a path from `start` reaches it.
  std::vector<bool> reached(const Nodes& start, Direction direction) const;
  /// Adds the nodes that read shapes, and those on paths that come back. Returns one that it
  /// cannot.
  const Node* close(Region& region) const;

  const Graph& graph_;
  std::deque<Nodes> claimed_;
  std::vector<const Nodes*> owners_;  // of each node
};

}  // namespace attnc::ort
