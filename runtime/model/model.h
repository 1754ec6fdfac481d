// The reader of models, which the C API, Python and the command share.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/model/tensors.h"

namespace attnc::model {

/// Its members throw FormatError, or std::system_error. A part may be left empty if there is one.
class Model {
 public:
  static constexpr int64_t kMaxLayers = 10000;

  /// Reads only the config.
  explicit Model(Folder folder);

  const std::string& type() const { return type_; }
  /// The paths of the config and the weights, whether or not they are all there.
  std::set<std::string> files();
  std::vector<std::string_view> parts() const;
  int64_t layers(std::string_view part) const;
  /// Whether a layer has softmax attention, which some in a hybrid model do not.
  bool attends(std::string_view part, int64_t layer) const;
  Settings settings(std::string_view part, int64_t layer) const;

  /// The type of a layer's weights. The config tells, if they are not in the folder.
  attnc_dtype weight_type(std::string_view part, int64_t layer);
  std::unique_ptr<LoadedLayer> read(std::string_view part, int64_t layer);

 private:
  /// A part that this model has, with its tower's config.
  struct Stack {
    std::string_view name;
    std::shared_ptr<const Config> config;
    std::vector<const Part*> spellings;
  };

  const Stack& stack_of(std::string_view part) const;
  Scope find_scope(std::string_view part, int64_t layer);
  Checkpoint& checkpoint();

  Folder folder_;
  std::string type_;
  std::vector<Stack> stacks_;
  attnc_dtype dtype_ = ATTNC_F32;
  std::string listing_;
  std::optional<Checkpoint> checkpoint_;
};

}  // namespace attnc::model
