// From a layer's tensors, as its family stores them, to the fields of a configuration.
#pragma once

#include <attnc/attnc.h>

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "runtime/model/files/checkpoint.h"
#include "runtime/model/settings.h"

namespace attnc::model {

/// A configuration, and all that it points to.
struct LoadedLayer {
  Settings settings;
  attnc_layer_config config{};
  std::deque<Array> matrices;
  std::deque<std::vector<float>> lists;
};

/// Where a layer's tensors are in a checkpoint.
struct Scope {
  std::string prefix;
  const Part& part;
  /// Tensors and modules after the prefix that are no part of the attention. Any other is refused.
  std::vector<std::string> ignored;
  std::string root;  ///< The start of the prefix, which the model's other tensors have too.
};

std::unique_ptr<LoadedLayer> read_layer(const Config& config, Checkpoint& checkpoint,
                                        const Scope& scope, int64_t layer);

}  // namespace attnc::model
