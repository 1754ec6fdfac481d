#include "runtime/bindings/onnxruntime/kernel.h"

#include <algorithm>

#include "runtime/bindings/onnxruntime/trial.h"

namespace attnc::ort {
namespace {

/// Microsoft's Attention has a projection even where it is not in a layer.
const Value* lone_weight_in(const Region& region) {
  for (const Node* node : region.nodes) {
    if (!node->is({"com.microsoft.Attention"}) || !node->input(1)->is_constant_of_rank(2)) continue;
    const auto is_here = [&](const Node* reader) { return region.nodes.contains(reader); };
    if (std::ranges::count_if(node->input(1)->readers, is_here) == 1) return node->input(1);
  }
  return nullptr;
}

}  // namespace

Kernel::Kernel(const Region& region, bool as_layer, const Settings& settings)
    : program_(region.nodes), settings_(settings) {
  for (const Node* node : region.nodes) {
    for (const Value* value : node->outputs) {
      if (value) made_.push_back(value->name);
    }
  }
  const std::optional trial = as_layer ? std::optional(Trial(region)) : std::nullopt;
  if (trial) layer_ = std::make_unique<WholeLayer>(trial->result, settings.options());
  const Value* const lone = trial ? nullptr : lone_weight_in(region);
  if (!trial && !lone) return;

  for (const Value* input : Program::inputs_of(region.nodes)) {
    if (!input->is_constant) continue;
    const Tensor given = input->constant();
    Tensor kept = Tensor::at(nullptr, given.type, given.shape());
    if (input == lone) {
      kept.storage->packed = std::make_shared<Projection>(as_weight(given), settings.options());
    } else if (trial && trial->constants.contains(input)) {
      kept.storage->source = layer_->source_of(trial->constants.at(input).storage.get());
    }
    const bool is_held = kept.storage->packed || kept.storage->source;
    constants_.emplace_back(slot_of(input->name), is_held ? kept : given.copied());
  }
}

bool Kernel::makes(const std::string& name) const { return std::ranges::count(made_, name) > 0; }

size_t Kernel::slot_of(const std::string& name) const {
  const std::optional<size_t> slot = program_.find(name);
  if (!slot) refuse("{} does not belong to the claimed nodes", name);
  return *slot;
}

void Kernel::bind(Ort::ConstNode fused) {
  for (const Ort::ConstValueInfo& input : fused.GetInputs())
    inputs_.push_back(slot_of(input.GetName()));
  for (const Ort::ConstValueInfo& output : fused.GetOutputs())
    outputs_.push_back(slot_of(output.GetName()));
}

void Kernel::deliver(const Tensor& tensor, void* to) const {
  if (tensor.size() == 0 || (layer_ && layer_->write(tensor, to))) return;
  const auto* const attention = tensor.source<Attention>();
  if (tensor.storage->source && tensor.is_whole()) {
    tensor.storage->source->write(to);
  } else if (attention && tensor.factor == 1 &&
             tensor.layout.runs() == attention->layout().runs()) {
    attention->write_by_head(to);
  } else {
    copy(tensor, Tensor::at(to, tensor.type, tensor.shape()));
  }
}

void Kernel::run(OrtKernelContext* context) const {
  const Running running(context, settings_);
  std::vector<Slot> slots(program_.slot_count());
  for (const auto& [slot, constant] : constants_) {
    // Reading a pending tensor changes its storage, so each run has its own.
    const std::shared_ptr<const Source>& source = constant.storage->source;
    slots[slot].item = source ? Tensor::pending(source, constant.type, constant.shape()) : constant;
  }
  for (size_t i = 0; i < inputs_.size(); ++i)
    slots[inputs_[i]].item = Tensor::of(running.context.GetInput(i));
  for (size_t i = 0; i < outputs_.size(); ++i) slots[outputs_[i]].output = i;

  program_.run(slots, running.context);
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const Slot& slot = slots[outputs_[i]];
    if (slot.is_delivered) continue;
    const auto& tensor = std::get<Tensor>(slot.item);
    const Shape& shape = tensor.shape();
    deliver(tensor,
            running.context.GetOutput(i, shape.data(), shape.size()).GetTensorMutableRawData());
  }
}

}  // namespace attnc::ort
