#include "runtime/model/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>

#include "runtime/base/tensor.h"
#include "runtime/model/files/array.h"

namespace attnc::model {
namespace {

using Words = std::set<std::string, std::less<>>;

std::string shown(const Json& value) {
  constexpr size_t kLongest = 60;
  const std::string text = value.dump(-1, ' ', true);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

bool has_word(const std::string& key, const Words& words) {
  std::istringstream pieces(key);
  for (std::string piece; std::getline(pieces, piece, '_');) {
    if (words.contains(piece)) return true;
  }
  return false;
}

/// A config has many settings, and no list of them all, so they are judged by their names.
bool may_change_attention(const std::string& key, const Json& value) {
  static const Words kSigns = {"alibi", "attention", "attn",    "kv",     "mrope",
                               "qk",    "qkv",       "rope",    "rotary", "softcapping",
                               "sink",  "sinks",     "softcap", "window"};
  static const Words kAlsoThese = {"head_dim", "layer_types", "num_key_value_heads",
                                   "per_layer_config", "pruned_heads"};
  static const Words kHarmlessSigns = {"dropout", "flash",  "fp32",  "implementation",
                                       "pdrop",   "pooler", "upcast"};
  // The tensors show whether there are biases, and Transformers reads none of the rest.
  static const Words kHarmless = {"attention_bias", "final_logit_softcapping", "full_attn_mod",
                                  "sliding_window_size"};
  if (value.empty() || value == false) return false;
  if (key == "position_embedding_type") return value != "absolute";
  return (has_word(key, kSigns) || kAlsoThese.contains(key)) && !key.starts_with('_') &&
         !has_word(key, kHarmlessSigns) && !kHarmless.contains(key);
}

/// Returns the family's own settings, and those that any family or any rotary embedding has.
Json defaults_of(const Family& family) {
  Json settings = Json::parse(family.defaults);
  for (const char* key : {"model_type", "is_causal", "attnc_kept_heads"})
    settings.emplace(key, nullptr);
  for (const char* key : {"rope_parameters", "rope_scaling", "partial_rotary_factor",
                          "original_max_position_embeddings"}) {
    if (settings.contains("rope_theta")) settings.emplace(key, nullptr);
  }
  return settings;
}

Json settings_of(const Fields& given) {
  // In these, null means none or says to derive the value. Elsewhere it stands for the default.
  static const Words kNullable = {"attn_logit_softcapping", "head_dim",      "num_key_value_heads",
                                  "per_layer_config",       "q_lora_rank",   "rope_interleave",
                                  "rope_local_base_freq",   "sliding_window"};
  const Family& family = family_of(given);
  Json settings = defaults_of(family);
  for (const auto& [key, value] : given.all().items()) {
    if (std::ranges::count(family.unread, key) > 0) continue;
    const auto synonym = family.synonyms.find(key);
    const std::string& name = synonym == family.synonyms.end() ? key : synonym->second;
    if (!settings.contains(name)) {
      if (may_change_attention(key, value)) given.refuse(key);
      continue;
    }
    if (std::ranges::count(family.fixed, key) > 0) continue;
    if (name != key && given.has(name) && given.has(key) && given[name] != value)
      given.reject(key, fmt::format("it must agree with {}", name));
    if (!value.is_null() || kNullable.contains(name)) settings[name] = value;
  }
  const Fields rope(given["rope_parameters"], given.file());
  for (const std::string& key : family.fixed) {
    if (given.has(key) && given[key] != settings[key] && given[key] != rope[key]) given.refuse(key);
  }
  return settings;
}

}  // namespace

const Json& Fields::operator[](std::string_view key) const {
  static const Json kNull;
  const auto found = values_.find(key);
  return found == values_.end() ? kNull : *found;
}

int64_t Fields::count(std::string_view key, std::optional<int64_t> otherwise, int64_t least) const {
  if (otherwise && !has(key)) return *otherwise;
  const double value = (*this)[key].is_number() ? (*this)[key].get<double>() : -1;
  if (value < static_cast<double>(least) || value > runtime::kMaxExtent ||
      value != std::floor(value))
    reject(key, fmt::format("it must be a whole number from {} to {}", least, runtime::kMaxExtent));
  return static_cast<int64_t>(value);
}

double Fields::positive(std::string_view key, std::optional<double> otherwise) const {
  if (otherwise && !has(key)) return *otherwise;
  const double value = (*this)[key].is_number() ? (*this)[key].get<double>() : -1;
  if (value < 1e-30 || value > 1e30) reject(key, "it must be a positive number");
  return value;
}

bool Fields::flag(std::string_view key, bool otherwise) const {
  if (!has(key)) return otherwise;
  if (!(*this)[key].is_boolean()) reject(key, "it must be true or false");
  return (*this)[key].get<bool>();
}

void Fields::reject(std::string_view key, std::string_view rule) const {
  throw FormatError(file_, fmt::format("{} is {}; {}", key, shown((*this)[key]), rule));
}

void Fields::refuse(std::string_view key) const {
  throw Refusal(file_, fmt::format("{} is {}, which may change the model's attention in a way that "
                                   "attnc does not offer",
                                   key, shown((*this)[key])));
}

const Family& family_of(const Fields& given) {
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    for (const std::string_view type : family.types) {
      if (given["model_type"] == known.emplace_back(type)) return family;
    }
  }
  for (const auto& [type, towers] : wrappers()) known.emplace_back(type);
  throw Refusal(given.file(), fmt::format("model_type is {}, but attnc knows only {}",
                                          shown(given["model_type"]), fmt::join(known, ", ")));
}

Config::Config(const Fields& given)
    : Fields(settings_of(given), given.file()), family_(family_of(given)) {}

}  // namespace attnc::model
