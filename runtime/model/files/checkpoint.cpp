#include "runtime/model/files/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

namespace attnc::model {

std::string Checkpoint::listing_in(const Folder& folder, const std::string& named) {
  if (!named.empty()) return named;
  const std::string whole = "model.safetensors";
  const std::string index = whole + ".index.json";
  return !folder.open(whole) && folder.open(index) ? index : whole;
}

Checkpoint::Checkpoint(Folder folder, const std::string& listing)
    : folder_(std::move(folder)), listing_(folder_.path_of(listing)) {
  if (!folder_.open(listing))
    throw FormatError(listing_,
                      "there is no such file; attnc reads weights from safetensors alone");
  if (listing.ends_with(".json")) {
    read_index(listing);
    return;
  }
  for (const std::string& tensor : shard(listing).names()) shard_of_[tensor] = listing;
}

Checkpoint::Checkpoint(Safetensors file) : listing_(file.file()) {
  for (const std::string& tensor : file.names()) shard_of_[tensor] = listing_;
  opened_.emplace(listing_, std::move(file));
}

void Checkpoint::read_index(const std::string& index) {
  const Json shards = folder_.read_json(index)["weight_map"];
  if (!shards.is_object())
    throw FormatError(listing_, "weight_map is missing, or is not an object");
  for (const auto& [tensor, name] : shards.items()) {
    if (!name.is_string())
      throw FormatError(listing_, fmt::format("the shard of '{}' is not a file's name", tensor));
    files_.insert(shard_of_[tensor] = name);
    if (!Folder::stays_inside(shard_of_[tensor])) {
      throw FormatError(
          listing_,
          fmt::format("the shard of '{}' is {}, which is outside the folder", tensor, name.dump()));
    }
  }
  // Transformers takes only the files from the index. It loads all that they hold, and of two
  // tensors with one name, it keeps that of the later file.
  for (const std::string& file : files_) {
    std::unique_ptr<std::istream> stream = folder_.open(file);
    if (!stream) continue;
    try {
      for (const std::string& tensor : Safetensors(std::move(stream), file).names())
        shard_of_[tensor] = std::max(shard_of_[tensor], file);
    } catch (const FormatError&) {  // NOLINT(bugprone-empty-catch): it is told once it is wanted.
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
    throw FormatError(folder_.path_of(name), "this shard is missing, but the index lists it");
  return opened_.try_emplace(name, std::move(stream), folder_.path_of(name)).first->second;
}

const Safetensors& Checkpoint::file_of(const std::string& tensor) {
  if (!contains(tensor))
    throw FormatError(listing_, fmt::format("there is no tensor '{}'", tensor));
  return shard(shard_of_.at(tensor));
}

}  // namespace attnc::model
