// What runs in the place of one region's nodes.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "runtime/bindings/onnxruntime/program.h"
#include "runtime/bindings/onnxruntime/values/layer.h"

namespace attnc::ort {

class Kernel {
 public:
  /// Refuses to be a layer if the region is none.
  Kernel(const Region& region, bool as_layer, const Settings& settings);

  bool is_layer() const { return layer_ != nullptr; }
  /// If so, it has copied what it needs of every constant, and ONNX Runtime may free its own.
  bool keeps_constants() const { return !constants_.empty(); }
  bool makes(const std::string& name) const;

  /// Learns the order of the inputs and outputs of the node that has replaced the region.
  void bind(Ort::ConstNode fused);
  /// Many threads may call this at once.
  void run(OrtKernelContext* context) const;

 private:
  size_t slot_of(const std::string& name) const;
  void deliver(const Tensor& tensor, void* to) const;

  Program program_;
  Settings settings_;
  std::vector<std::string> made_;
  std::unique_ptr<WholeLayer> layer_;
  std::vector<std::pair<size_t, Tensor>> constants_;  // by slot
  std::vector<size_t> inputs_, outputs_;              // slots
};

}  // namespace attnc::ort
