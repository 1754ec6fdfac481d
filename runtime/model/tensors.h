// From a layer's tensors, as its family stores them, to the fields of a configuration.
#pragma once

#include <attnc/attnc.h>

#include <deque>
#include <string>
#include <vector>

#include "runtime/model/checkpoint.h"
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
  const Names& names;
};

/// Adds the tensors to a layer that has its settings. Any other under the scope is refused.
void read_tensors(const Config& config, Checkpoint& checkpoint, const Scope& scope,
                  LoadedLayer& layer);

}  // namespace attnc::model
