// The execution provider of one session.
#pragma once

#include <memory>
#include <vector>

#include "runtime/bindings/onnxruntime/kernel.h"

namespace attnc::ort {

constexpr const char* kProviderName = "AttncExecutionProvider";

/// Is told of each attention that this thread's sessions meet. The reason is null for one that is
/// taken.
using Listener = void (*)(const char* name, const char* reason, int is_layer);
void listen(Listener listener);

/// Runs the body of one of ONNX Runtime's callbacks, and turns any exception into a status.
template <class Body>
OrtStatus* guarded(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    const bool is_input = dynamic_cast<const Refusal*>(&error) != nullptr;
    return Ort::GetApi().CreateStatus(is_input ? ORT_INVALID_ARGUMENT : ORT_FAIL, error.what());
  }
}

class Provider : public OrtEp {
 public:
  Provider(const OrtSessionOptions* options, const OrtLogger* logger);

 private:
  struct Compiled;

  void claim(const OrtGraph* graph, OrtEpGraphSupportInfo* claims);
  std::unique_ptr<Compiled> compile(Ort::ConstNode fused);
  void report(const Node& node, const char* reason, bool is_layer) const;

  Settings settings_;
  Ort::Logger logger_;
  std::vector<std::unique_ptr<Kernel>> waiting_;  // from their claims until they are compiled
};

}  // namespace attnc::ort
