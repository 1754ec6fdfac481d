#include "runtime/model/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <utility>

namespace attnc::model {
namespace {

constexpr const char* kWhole = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

/// Only the name is judged. A hub's cache links each file to a folder beside the model's.
bool stays_inside(const std::string& name) {
  const std::filesystem::path path = name;
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::ranges::count(path, "..") == 0;
}

}  // namespace

bool Checkpoint::is_in(const Folder& folder) { return folder.open(kWhole) || folder.open(kIndex); }

Checkpoint::Checkpoint(Folder folder) : folder_(std::move(folder)) {
  if (!is_in(folder_)) {
    throw FormatError(folder_.path, fmt::format("there is neither {} nor {}; attnc reads weights "
                                                "from safetensors alone",
                                                kWhole, kIndex));
  }
  if (!folder_.open(kWhole)) {
    read_index();
    return;
  }
  listing_ = folder_.path_of(kWhole);
  for (const std::string& tensor : shard(kWhole).names()) shard_of_[tensor] = kWhole;
}

void Checkpoint::read_index() {
  listing_ = folder_.path_of(kIndex);
  Json index = folder_.read_json(kIndex);
  const Json& shards = index["weight_map"];
  if (!shards.is_object())
    throw FormatError(listing_, "weight_map is missing, or is not an object");
  for (const auto& [tensor, name] : shards.items()) {
    if (!name.is_string())
      throw FormatError(listing_, fmt::format("the shard of '{}' is not a file's name", tensor));
    shard_of_[tensor] = name;
    if (!stays_inside(shard_of_[tensor])) {
      throw FormatError(
          listing_,
          fmt::format("the shard of '{}' is {}, which is outside the folder", tensor, name.dump()));
    }
  }
}

std::vector<std::string> Checkpoint::names_under(const std::string& prefix) const {
  std::vector<std::string> names;
  for (auto at = shard_of_.lower_bound(prefix);
       at != shard_of_.end() && at->first.starts_with(prefix); ++at)
    names.push_back(at->first);
  return names;
}

const Safetensors& Checkpoint::shard(const std::string& name) {
  if (opened_.contains(name)) return opened_.at(name);
  std::unique_ptr<std::istream> stream = folder_.open(name);
  if (!stream)
    throw FormatError(folder_.path_of(name),
                      fmt::format("this shard is missing, but {} lists it", kIndex));
  return opened_.try_emplace(name, std::move(stream), folder_.path_of(name)).first->second;
}

const Safetensors& Checkpoint::file_of(const std::string& tensor) {
  const auto missing = [&](const std::string& file) {
    return FormatError(file, fmt::format("there is no tensor '{}'", tensor));
  };
  if (!contains(tensor)) throw missing(listing_);
  const Safetensors& file = shard(shard_of_.at(tensor));
  if (!file.contains(tensor)) throw missing(file.file());
  return file;
}

}  // namespace attnc::model
