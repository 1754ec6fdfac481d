// The files of a model.
#pragma once

#include <cstdint>
#include <functional>
#include <istream>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace attnc::model {

using Json = nlohmann::json;

struct Folder {
  static constexpr int64_t kMaxJsonBytes = 100'000'000;
  static constexpr int kMaxNesting = 32;

  static Folder on_disk(const std::string& path);
  /// Only the name is judged. A hub's cache links each file to a folder beside the model's.
  static bool stays_inside(const std::string& name);

  std::string path_of(const std::string& name) const;
  /// The file must be there, and hold an object.
  Json read_json(const std::string& name) const;

  std::string path;
  /// Returns null if there is no file of that name.
  std::function<std::unique_ptr<std::istream>(const std::string& name)> open;
  std::vector<std::string> names;  ///< Of what is directly in it.
};

}  // namespace attnc::model
