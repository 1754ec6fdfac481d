#include "runtime/bindings/onnxruntime/program.h"

#include <algorithm>

namespace attnc::ort {

Program::Program(const Nodes& nodes) {
  const auto slots_of = [&](const std::vector<const Value*>& values) {
    std::vector<size_t> slots;
    slots.reserve(values.size());
    for (const Value* value : values)
      slots.push_back(value ? slots_.try_emplace(value->name, slots_.size()).first->second
                            : Frame::kAbsent);
    return slots;
  };
  for (const Node* node : nodes) {
    instructions_.push_back({fmt::format("{} \"{}\"", node->op, node->name), step_of(*node),
                             slots_of(node->inputs), slots_of(node->outputs)});
  }
}

std::vector<const Value*> Program::inputs_of(const Nodes& nodes) {
  std::vector<const Value*> inputs;
  for (const Node* node : nodes) {
    for (const Value* value : node->inputs) {
      const bool is_new = value && std::ranges::count(inputs, value) == 0;
      if (is_new && !(value->producer && nodes.contains(value->producer))) inputs.push_back(value);
    }
  }
  return inputs;
}

std::optional<size_t> Program::find(const std::string& name) const {
  const auto found = slots_.find(name);
  return found == slots_.end() ? std::nullopt : std::optional(found->second);
}

void Program::run(std::span<Slot> slots, const Ort::KernelContext& context) const {
  for (const Instruction& instruction : instructions_) {
    try {
      instruction.step({slots, instruction.inputs, instruction.outputs, &context});
    } catch (const Refusal& reason) {
      refuse("{}: {}", instruction.name, reason.what());
    }
  }
}

void Program::try_out(std::span<Slot> slots) const {
  for (const Instruction& instruction : instructions_) {
    try {
      instruction.step({slots, instruction.inputs, instruction.outputs, nullptr});
    } catch (const Refusal&) {
      continue;
    }
  }
}

}  // namespace attnc::ort
