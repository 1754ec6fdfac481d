// What a claimed node does in a run. Most only describe their results, and move no data.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "runtime/bindings/onnxruntime/operators/graph.h"
#include "runtime/bindings/onnxruntime/values/scores.h"
#include "runtime/bindings/onnxruntime/values/tensor.h"

namespace attnc::ort {

/// A value in one run. Scores also stand for their own softmax.
using Item = std::variant<std::monostate, Tensor, Scores>;

struct Slot {
  Item item;
  /// Which of the claimed nodes' outputs this is, if anything else reads it.
  std::optional<size_t> output;
  bool is_delivered = false;
};

/// The inputs and outputs of one step.
class Frame {
 public:
  static constexpr size_t kAbsent = -1;

  /// `context` may be null if no slot is an output.
  Frame(std::span<Slot> slots, std::span<const size_t> inputs, std::span<const size_t> outputs,
        const Ort::KernelContext* context)
      : slots_(slots), inputs_(inputs), outputs_(outputs), context_(context) {}

  size_t input_count() const { return inputs_.size(); }
  size_t output_count() const { return outputs_.size(); }

  /// Is null if the input is absent, or of another kind.
  template <class Kind = Tensor>
  const Kind* find(size_t i) const {
    return i < inputs_.size() && inputs_[i] != kAbsent ? std::get_if<Kind>(&slots_[inputs_[i]].item)
                                                       : nullptr;
  }
  const Tensor& tensor(size_t i) const {
    const Tensor* const found = find(i);
    if (!found) refuse("input {} is absent", i);
    return *found;
  }
  Shape integers(size_t i) const { return integers_in(tensor(i)); }
  Shape shape(size_t i) const {
    return find<Scores>(i) ? find<Scores>(i)->shape() : tensor(i).shape();
  }

  bool wants(size_t i) const { return i < outputs_.size() && outputs_[i] != kAbsent; }
  void set(Item item, size_t i = 0) const {
    if (wants(i)) slots_[outputs_[i]].item = std::move(item);
  }
  /// Makes an output for the step to fill. It is ONNX Runtime's own, if that reads it.
  Tensor make(size_t i, Type type, const Shape& shape) const {
    Slot* const slot = wants(i) ? &slots_[outputs_[i]] : nullptr;
    const Tensor made = [&] {
      if (!slot || !slot->output) return Tensor::allocated(type, shape);
      slot->is_delivered = true;
      return Tensor::at(
          context_->GetOutput(*slot->output, shape.data(), shape.size()).GetTensorMutableRawData(),
          type, shape);
    }();
    set(made, i);
    return made;
  }

 private:
  std::span<Slot> slots_;
  std::span<const size_t> inputs_, outputs_;
  const Ort::KernelContext* context_;
};

/// It keeps nothing of the graph, and many runs may call it at once.
using Step = std::function<void(const Frame&)>;

/// Whether the node only gives another view of its first input.
bool is_move(const Node& node);
/// Whether it is a move, or works on a shape or a scalar.
bool is_auxiliary(const Node& node);
/// Whether it multiplies its first input by a constant matrix.
bool is_projection(const Node& node);
/// Whether it is an ordinary MatMul, or has only a factor and transposes beside that.
bool is_product(const Node& node);

/// The step of a node that the matcher has accepted.
Step step_of(const Node& node);

/// These are empty for an operator of another kind.
Step move_step(const Node& node);
Step arithmetic_step(const Node& node);

}  // namespace attnc::ort
