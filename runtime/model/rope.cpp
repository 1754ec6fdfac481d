// The spellings of a rotary embedding in a config.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "runtime/model/config.h"
#include "runtime/model/settings.h"

namespace attnc::model {
namespace {

/// Newer configs have rope_parameters, with an entry for each type of layer if those have their own
/// bases. Older ones have rope_scaling, which then leaves out the layers that slide.
Json parameters_of(const Config& config, bool slides) {
  const bool older = !config["rope_scaling"].empty();
  const bool newer = !config["rope_parameters"].empty();
  if (older && newer && config["rope_parameters"] != config["rope_scaling"])
    config.reject("rope_scaling", "but rope_parameters says otherwise; keep one of them");
  const char* const key = older ? "rope_scaling" : "rope_parameters";
  Json all = config.has(key) ? config[key] : Json::parse(config.family().default_rope);
  const bool by_type = config.all().contains("rope_local_base_freq");
  if (by_type && (newer || (!older && !all.empty()))) {
    if (!all.contains("sliding_attention") && !all.contains("full_attention"))
      config.reject(key, "it must have an entry for each type of layer");
    all = Json(all[slides ? "sliding_attention" : "full_attention"]);
  } else if (by_type && older) {
    // Releases of Transformers differ in whether they read this family's "type".
    if (!all.contains("rope_type")) config.reject(key, "it must have a rope_type");
    if (slides) all = nullptr;
  }
  if (!all.is_null() && !all.is_object()) config.reject(key, "it must be an object");
  return all.is_null() ? Json::object() : all;
}

void refuse_unknown(const Fields& given, const Family& family) {
  static const std::set<std::string> kKnown = {"attention_factor",
                                               "beta_fast",
                                               "beta_slow",
                                               "factor",
                                               "finetuned",
                                               "high_freq_factor",
                                               "long_factor",
                                               "low_freq_factor",
                                               "mscale",
                                               "mscale_all_dim",
                                               "original_max_position_embeddings",
                                               "partial_rotary_factor",
                                               "rope_theta",
                                               "rope_type",
                                               "short_factor",
                                               "truncate",
                                               "type"};
  for (const auto& [key, value] : given.all().items()) {
    // Text has one position on all the axes, so it does not matter how the pairs are shared out.
    if (family.position_axes && (key == "mrope_section" || key == "mrope_interleaved")) continue;
    if (!value.is_null() && !kKnown.contains(key)) given.refuse(key);
  }
}

attnc_rope_type rope_type_of(const Fields& given, const Family& family) {
  static const std::map<std::string, attnc_rope_type> kTypes = {{"default", 0},
                                                                {"linear", ATTNC_ROPE_LINEAR},
                                                                {"llama3", ATTNC_ROPE_LLAMA3},
                                                                {"yarn", ATTNC_ROPE_YARN},
                                                                {"longrope", ATTNC_ROPE_LONGROPE}};
  const char* const key = given.has("rope_type") ? "rope_type" : "type";
  if (!given.has(key)) {
    if (given.has("factor"))
      given.reject("factor", "but there is no rope_type to say how it applies");
    return 0;
  }
  if (!given[key].is_string()) given.reject(key, "it must be a name");
  std::string name = given[key];
  if (family.synonyms.contains(name)) name = family.synonyms.at(name);
  if (!kTypes.contains(name)) Fields({{"rope_type", name}}, given.file()).refuse("rope_type");
  return kTypes.at(name);
}

std::vector<float> factors_of(const Fields& given, const char* key, int64_t pairs) {
  if (!given[key].is_array() || std::cmp_not_equal(given[key].size(), pairs))
    given.reject(key, fmt::format("it must be a list of {} numbers", pairs));
  std::vector<float> factors;
  for (const Json& each : given[key])
    factors.push_back(static_cast<float>(Fields({{key, each}}, given.file()).positive(key)));
  return factors;
}

/// YaRN's settings also spell "none" as 0.
double positive_or_zero(const Fields& given, const char* key) {
  return given[key] == 0 ? 0 : given.positive(key, 0);
}

void read_yarn(const Fields& given, Rope& rope) {
  attnc_rotary_scaling& s = rope.scaling;
  s.beta_fast = positive_or_zero(given, "beta_fast");
  s.beta_slow = positive_or_zero(given, "beta_slow");
  s.no_truncate = given.flag("truncate", !given.all().contains("truncate")) ? 0 : 1;
  const auto growth = [&](double weight) {
    return 1 + (0.1 * weight * std::log(std::max(s.factor, 1.0)));
  };
  const double turned = positive_or_zero(given, "mscale");
  const double all = positive_or_zero(given, "mscale_all_dim");
  s.attention_factor =
      given.positive("attention_factor", turned > 0 && all > 0 ? growth(turned) / growth(all) : 0);
  rope.score_factor = growth(all) * growth(all);
}

/// Only a share of the pairs turn, but they pair up and are as fast as if all did.
std::vector<float> proportional(const Fields& given, double base, int64_t dim, double share) {
  const auto width = static_cast<double>(dim);
  std::vector<float> frequencies(dim / 2);
  for (int64_t i = 0; i < static_cast<int64_t>(share * width / 2); ++i) {
    frequencies[i] = static_cast<float>(std::pow(base, -2 * static_cast<double>(i) / width) /
                                        given.positive("factor", 1));
  }
  return frequencies;
}

}  // namespace

Rope::Rope(const Config& config, int64_t dim, bool slides)
    : pairing(config.flag("rope_interleave") ? ATTNC_ROTARY_INTERLEAVED : ATTNC_ROTARY_HALVES) {
  const Fields given(parameters_of(config, slides), config.file());
  refuse_unknown(given, config.family());
  const bool local = slides && config.has("rope_local_base_freq");
  base = static_cast<float>(
      given.positive("rope_theta", config.positive(local ? "rope_local_base_freq" : "rope_theta")));

  const char* const partial = "partial_rotary_factor";
  const Fields& where = given.has(partial) ? given : config;
  const double share = where.positive(partial, 1);
  if (given["rope_type"] == "proportional" && share <= 1 && !given.has("mscale_all_dim")) {
    turned = dim;
    frequencies = proportional(given, base, dim, share);
    return;
  }
  if (share != 1 && !config.family().partial_rotary) where.refuse(partial);
  turned = share > 1 ? 0 : static_cast<int64_t>(static_cast<double>(dim) * share);
  if (turned == 0 || turned % 2 != 0)
    where.reject(partial,
                 fmt::format("the part of {} components that it turns must be whole pairs", dim));

  scaling = {sizeof(scaling), rope_type_of(given, config.family())};
  if (scaling.rope_type != ATTNC_ROPE_YARN && given.has("mscale_all_dim"))
    given.refuse("mscale_all_dim");
  if (scaling.rope_type == 0) return;
  if (scaling.rope_type == ATTNC_ROPE_LINEAR) {
    scaling.factor = given.positive("factor");
    return;
  }
  const char* const original = "original_max_position_embeddings";
  const int64_t longest = config.count("max_position_embeddings");
  const int64_t length = config.count(original, given.count(original, longest, 2), 2);
  scaling.original_max_position_embeddings = length;
  scaling.factor =
      given.positive("factor", static_cast<double>(longest) / static_cast<double>(length));
  if (scaling.rope_type == ATTNC_ROPE_LLAMA3) {
    scaling.factor = given.positive("factor");
    scaling.low_freq_factor = given.positive("low_freq_factor");
    scaling.high_freq_factor = given.positive("high_freq_factor");
  } else if (scaling.rope_type == ATTNC_ROPE_YARN) {
    read_yarn(given, *this);
  } else {
    scaling.attention_factor = given.positive("attention_factor", 0);
    short_factor = factors_of(given, "short_factor", turned / 2);
    long_factor = factors_of(given, "long_factor", turned / 2);
  }
}

}  // namespace attnc::model
