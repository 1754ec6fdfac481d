// The steps of some nodes, in order. It outlives the graph.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/bindings/onnxruntime/operators/step.h"
#include "runtime/bindings/onnxruntime/region.h"

namespace attnc::ort {

class Program {
 public:
  explicit Program(const Nodes& nodes);

  /// The values that are read, but not made here. They are the graph's, and live only as it does.
  static std::vector<const Value*> inputs_of(const Nodes& nodes);

  std::optional<size_t> find(const std::string& name) const;
  size_t slot_count() const { return slots_.size(); }

  /// Fills the slots that the nodes make. An error names its node.
  void run(std::span<Slot> slots, const Ort::KernelContext& context) const;
  /// Likewise, but a step that fails only leaves its slots empty.
  void try_out(std::span<Slot> slots) const;

 private:
  struct Instruction {
    std::string name;
    Step step;
    std::vector<size_t> inputs, outputs;
  };

  std::map<std::string, size_t> slots_;
  std::vector<Instruction> instructions_;
};

}  // namespace attnc::ort
