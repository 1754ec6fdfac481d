// A model's tensors, in one safetensors file or in shards.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "runtime/model/files/folder.h"
#include "runtime/model/files/safetensors.h"

namespace attnc::model {

/// Only the shards whose tensors are wanted need be there.
class Checkpoint {
 public:
  /// Returns the file that lists a folder's tensors: `named`, or else the usual one that is there.
  static std::string listing_in(const Folder& folder, const std::string& named);
  Checkpoint(Folder folder, const std::string& listing);
  explicit Checkpoint(Safetensors file);

  /// The file that lists the tensors.
  const std::string& listing() const { return listing_; }
  /// The shards that it names, if it is an index.
  const std::set<std::string>& files() const { return files_; }
  bool contains(const std::string& tensor) const { return shard_of_.contains(tensor); }
  std::vector<std::string> names_under(const std::string& prefix) const;

  /// Whether the tensor is listed, and its shard is in the folder.
  bool is_at_hand(const std::string& tensor) const {
    return contains(tensor) && folder_.open(shard_of_.at(tensor));
  }
  /// Returns the file that has the tensor.
  const Safetensors& file_of(const std::string& tensor);

 private:
  void read_index(const std::string& index);
  const Safetensors& shard(const std::string& name);

  Folder folder_;
  std::string listing_;
  std::set<std::string> files_;
  std::map<std::string, std::string> shard_of_;
  std::map<std::string, Safetensors> opened_;
};

}  // namespace attnc::model
