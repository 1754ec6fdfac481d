// What Transformers' loader reads before it builds a model: which code runs, and on which weights.
#pragma once

#include <attnc/attnc.h>

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/model/config.h"

namespace attnc::model {

/// Refuses a folder whose attention the loader would change in a way that no setting of it shows.
struct Loading {
  explicit Loading(const Folder& folder);

  std::string type;
  /// The settings of each tower, by its name. A model that is read as one has no name.
  std::vector<std::pair<std::string_view, Fields>> towers;
  attnc_dtype dtype = ATTNC_F32;  ///< The type that the config says the weights have.
  std::string weights;            ///< The file or the index that the config names, if it names one.
};

}  // namespace attnc::model
