#include "runtime/bindings/onnxruntime/kernel.h"

#include <algorithm>
#include <string_view>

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

size_t hash_of(const Tensor& dense) {
  const auto size = static_cast<size_t>(dense.size() * bytes_in(dense.type));
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(dense.data()), size});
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
    constants_.push_back(
        {input->name, slot_of(input->name), hash_of(given), is_held ? kept : given.copied()});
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

// A session's own initializers replace the file's only after the nodes have been claimed.
void Kernel::require_unchanged_constants(std::span<const Slot> slots) const {
  for (const Constant& constant : constants_) {
    const auto* const given = std::get_if<Tensor>(&slots[constant.slot].item);
    require(!given || hash_of(*given) == constant.hash,
            "add_initializer has replaced {}, which attnc has already packed; use "
            "add_external_initializers, or change the model",
            constant.name);
  }
  are_constants_checked_ = true;
}

void Kernel::run(OrtKernelContext* context) const {
  const Running running(context, settings_);
  std::vector<Slot> slots(program_.slot_count());
  for (size_t i = 0; i < inputs_.size(); ++i)
    slots[inputs_[i]].item = Tensor::of(running.context.GetInput(i));
  if (!are_constants_checked_) require_unchanged_constants(slots);
  for (const Constant& constant : constants_) {
    // Reading a pending tensor changes its storage, so each run has its own.
    const Tensor& kept = constant.kept;
    const std::shared_ptr<const Source>& source = kept.storage->source;
    slots[constant.slot].item = source ? Tensor::pending(source, kept.type, kept.shape()) : kept;
  }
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
