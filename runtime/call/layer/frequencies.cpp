#include "runtime/call/layer/frequencies.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string_view>

#include "runtime/base/error.h"
#include "runtime/base/structs.h"

namespace attnc::runtime {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

double checked_positive(double value, std::string_view name) {
  require(value > 0 && std::isfinite(value), "{} is {}; it must be positive and finite", name,
          value);
  return value;
}

double positive_or(double value, double otherwise, std::string_view name) {
  return value == 0 ? otherwise : checked_positive(value, name);
}

void refuse_unused_fields(const attnc_rotary_scaling& s) {
  const auto only = [](bool used, bool set, std::string_view names) {
    require(used || !set, "the rotary scaling has {}, which its rope_type does not use", names);
  };
  const bool yarn = s.rope_type == ATTNC_ROPE_YARN;
  const bool longrope = s.rope_type == ATTNC_ROPE_LONGROPE;
  only(s.rope_type != ATTNC_ROPE_LINEAR, s.original_max_position_embeddings != 0,
       "original_max_position_embeddings");
  only(s.rope_type == ATTNC_ROPE_LLAMA3, s.low_freq_factor != 0 || s.high_freq_factor != 0,
       "low_freq_factor or high_freq_factor");
  only(yarn, s.beta_fast != 0 || s.beta_slow != 0 || s.no_truncate, "a beta, or no truncation");
  only(yarn || longrope, s.attention_factor != 0, "attention_factor");
  only(longrope, s.short_factor || s.long_factor, "short_factor or long_factor");
}

}  // namespace

Frequencies::Frequencies(const attnc_layer_config& config, int64_t dim) {
  if (config.rotary == ATTNC_ROTARY_NONE) {
    require(config.rotary_base == 0 && config.rotary_dim == 0 && !config.rotary_frequencies &&
                !config.rotary_scaling,
            "a rotary option is set, but rotary is ATTNC_ROTARY_NONE");
    return;
  }
  require(config.rotary == ATTNC_ROTARY_INTERLEAVED || config.rotary == ATTNC_ROTARY_HALVES,
          "rotary is {}; it must be one of the ATTNC_ROTARY constants", config.rotary);
  const int64_t turned = config.rotary_dim == 0 ? dim : config.rotary_dim;
  require(turned > 0 && turned <= dim && turned % 2 == 0,
          "rotary_dim is {}; it must be even, and at most the head dimension of {}", turned, dim);
  const double base = positive_or(config.rotary_base, 10000, "rotary_base");
  for (int64_t i = 0; i < turned / 2; ++i) {
    usual_.push_back(config.rotary_frequencies ? config.rotary_frequencies[i]
                                               : std::pow(base, -2.0 * static_cast<double>(i) /
                                                                    static_cast<double>(turned)));
    require(std::isfinite(usual_.back()), "rotary_frequencies[{}] is not finite", i);
  }
  if (!config.rotary_scaling) return;
  require(!config.rotary_frequencies, "rotary_frequencies and rotary_scaling are both given");
  scale(checked_struct(config.rotary_scaling, "rotary_scaling"), base);
  const auto is_finite = [](double x) { return std::isfinite(x); };
  require(std::ranges::all_of(usual_, is_finite) && std::ranges::all_of(long_, is_finite) &&
              std::isfinite(static_cast<float>(magnitude_)),
          "the rotary scaling gives a frequency or an attention_factor that is not finite");
}

void Frequencies::scale(const attnc_rotary_scaling& s, double base) {
  require(s.rope_type >= ATTNC_ROPE_LINEAR && s.rope_type <= ATTNC_ROPE_LONGROPE,
          "rope_type is {}; it must be one of the ATTNC_ROPE constants", s.rope_type);
  refuse_unused_fields(s);
  checked_positive(s.factor, "the rotary scaling's factor");
  if (s.rope_type == ATTNC_ROPE_LINEAR) {
    for (double& frequency : usual_) frequency /= s.factor;
    return;
  }
  original_length_ = s.original_max_position_embeddings;
  require(original_length_ > 1, "original_max_position_embeddings is {}; it must be at least 2",
          original_length_);
  if (s.rope_type == ATTNC_ROPE_LLAMA3) scale_as_llama3(s);
  if (s.rope_type == ATTNC_ROPE_YARN) scale_as_yarn(s, base);
  if (s.rope_type == ATTNC_ROPE_LONGROPE) scale_as_longrope(s);
  magnitude_ = positive_or(s.attention_factor, magnitude_, "attention_factor");
}

// A pair keeps its frequency if it made many turns over the original length, and is slowed by the
// factor if it made few. Between those, the blend is linear in the turns.
void Frequencies::scale_as_llama3(const attnc_rotary_scaling& s) {
  const double few = checked_positive(s.low_freq_factor, "low_freq_factor");
  const double many = checked_positive(s.high_freq_factor, "high_freq_factor");
  require(many >= few, "high_freq_factor is {}, which is below low_freq_factor, {}", many, few);
  for (double& frequency : usual_) {
    const double turns = frequency * static_cast<double>(original_length_) / kTurn;
    const double kept = std::clamp((turns - few) / (many - few), 0.0, 1.0);
    frequency = std::lerp(frequency / s.factor, frequency, kept);
  }
}

// Likewise, but the blend is linear in the pair's index.
void Frequencies::scale_as_yarn(const attnc_rotary_scaling& s, double base) {
  const auto count = static_cast<double>(pairs());
  const auto pair_that_makes = [&](double turns) {
    return count * std::log(static_cast<double>(original_length_) / (turns * kTurn)) /
           std::log(base);
  };
  const double fast = pair_that_makes(positive_or(s.beta_fast, 32, "beta_fast"));
  const double slow = pair_that_makes(positive_or(s.beta_slow, 1, "beta_slow"));
  const double first = std::max(s.no_truncate ? fast : std::floor(fast), 0.0);
  const double last = std::min(s.no_truncate ? slow : std::ceil(slow), (2 * count) - 1);
  const double width = first == last ? 0.001 : last - first;
  for (int64_t i = 0; i < pairs(); ++i) {
    const double slowed = std::clamp((static_cast<double>(i) - first) / width, 0.0, 1.0);
    usual_[i] = std::lerp(usual_[i], usual_[i] / s.factor, slowed);
  }
  magnitude_ = 1 + (0.1 * std::log(std::max(s.factor, 1.0)));
}

void Frequencies::scale_as_longrope(const attnc_rotary_scaling& s) {
  require(s.short_factor && s.long_factor, "LongRoPE needs short_factor and long_factor");
  for (int64_t i = 0; i < pairs(); ++i) {
    long_.push_back(usual_[i] / checked_positive(s.long_factor[i], "an entry of long_factor"));
    usual_[i] /= checked_positive(s.short_factor[i], "an entry of short_factor");
  }
  magnitude_ = std::sqrt(1 + (std::log(std::max(s.factor, 1.0)) / std::log(original_length_)));
}

}  // namespace attnc::runtime
