// Runs a region on made-up shapes and no data, to learn whether it is a layer and of what form.
//
// A graph seldom states its count of heads: that follows from a Reshape to a list that other nodes
// compute. The trial only predicts. Every run checks its own shapes against the form, and takes the
// steps one by one if they differ.
#pragma once

#include <map>

#include "runtime/bindings/onnxruntime/region.h"

namespace attnc::ort {

struct Trial {
  /// Refuses if the steps cannot make the region's result from those shapes.
  explicit Trial(const Region& region);

  Tensor result;  ///< It is pending.
  std::map<const Value*, Tensor> constants;
};

}  // namespace attnc::ort
