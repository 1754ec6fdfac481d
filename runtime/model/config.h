// A model's config.json, read as its family reads it.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "runtime/model/families.h"
#include "runtime/model/files/folder.h"

namespace attnc::model {

/// A JSON object whose values are checked as they are read. An absent one reads as null.
class Fields {
 public:
  Fields(Json values, std::string file) : values_(std::move(values)), file_(std::move(file)) {}

  const Json& all() const { return values_; }
  const std::string& file() const { return file_; }
  const Json& operator[](std::string_view key) const;
  bool has(std::string_view key) const { return !(*this)[key].is_null(); }

  /// These fail on null, unless there is a value for `otherwise`.
  int64_t count(std::string_view key, std::optional<int64_t> otherwise = {},
                int64_t least = 1) const;
  double positive(std::string_view key, std::optional<double> otherwise = {}) const;
  bool flag(std::string_view key, bool otherwise = false) const;

  /// Fails with "KEY is VALUE; " and then `rule`.
  [[noreturn]] void reject(std::string_view key, std::string_view rule) const;
  /// Likewise, for a value that is valid in a model but is not offered.
  [[noreturn]] void refuse(std::string_view key) const;

 private:
  Json values_;
  std::string file_;
};

/// Refuses a model_type that has no family.
const Family& family_of(const Fields& given);

/// It has just the settings of its family, with their defaults. Any other setting that may concern
/// attention is refused.
class Config : public Fields {
 public:
  explicit Config(const Fields& given);
  /// Takes the settings as they are.
  Config(Fields settings, const Family& family) : Fields(std::move(settings)), family_(family) {}

  const Family& family() const { return family_; }

 private:
  const Family& family_;
};

}  // namespace attnc::model
