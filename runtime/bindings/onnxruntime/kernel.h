// What runs in the place of one region's nodes.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/bindings/onnxruntime/program.h"
#include "runtime/bindings/onnxruntime/values/layer.h"

namespace attnc::ort {

class Kernel {
 public:
  /// Refuses to be a layer if the region is none.
  Kernel(const Region& region, bool as_layer, const Settings& settings);

  bool is_layer() const { return layer_ != nullptr; }
  bool makes(const std::string& name) const;

  /// Learns the order of the inputs and outputs of the node that has replaced the region.
  void bind(Ort::ConstNode fused);
  /// Many threads may call this at once.
  void run(OrtKernelContext* context) const;

 private:
  struct Constant {
    std::string name;
    size_t slot, hash;
    Tensor kept;
  };

  size_t slot_of(const std::string& name) const;
  void require_unchanged_constants(std::span<const Slot> slots) const;
  void deliver(const Tensor& tensor, void* to) const;

  Program program_;
  Settings settings_;
  std::vector<std::string> made_;
  std::unique_ptr<WholeLayer> layer_;
  std::vector<Constant> constants_;
  mutable std::atomic<bool> are_constants_checked_ = false;
  std::vector<size_t> inputs_, outputs_;  // slots
};

}  // namespace attnc::ort
