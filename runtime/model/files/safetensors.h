// Reading .safetensors files.
#pragma once

#include <cstdint>
#include <istream>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "runtime/model/files/array.h"

namespace attnc::model {

/// Takes the files that the format's own library takes, and throws FormatError for others. Reads
/// only the tensors that are asked for, so the file may be a whole model.
class Safetensors {
 public:
  static constexpr uint64_t kMaxHeaderBytes = 100'000'000;
  static constexpr int kMaxNesting = 127;

  Safetensors(std::unique_ptr<std::istream> stream, std::string file);
  static Safetensors open(const std::string& path);

  const std::string& file() const { return file_; }
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const { return entries_.contains(name); }
  const std::vector<int64_t>& shape(const std::string& name) const { return entry(name).shape; }
  std::string bytes(const std::string& name) const;

  /// The type that `read` gives. Throws Refusal for a quantised tensor.
  attnc_dtype float_type(const std::string& name) const;

  const std::map<std::string, std::string>& metadata() const { return metadata_; }

  /// The tensor must be stored as F32, F16 or BF16, or as F64, which is narrowed to f32.
  Array read(const std::string& name) const;

 private:
  struct Entry {
    std::string dtype;
    std::vector<int64_t> shape;
    uint64_t begin, end;
  };

  const Entry& entry(const std::string& name) const;
  void parse_header(const std::string& text);
  void add_entry(const std::string& name, const nlohmann::json& value);
  void check_layout(uint64_t data_size) const;
  void require(bool holds, std::string_view fault) const;

  std::unique_ptr<std::istream> stream_;
  std::string file_;
  uint64_t data_start_ = 0;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> metadata_;
};

}  // namespace attnc::model
