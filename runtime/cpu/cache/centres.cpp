#include "runtime/cpu/cache/centres.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace attnc::runtime {
namespace {

constexpr int64_t kMostSamples = 64;

// A rotary embedding turns part of the mean away from later keys. So a mean is taken out only if
// its square is so many times the variance that it must pay.
constexpr double kLeastGain = 4;

constexpr float kOutlierRatio = 16;

double square_of(std::span<const float> x) {
  return std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
}

/// One key cannot show what keys share, but a component far above its median is taken for a bias.
void take_outliers(std::span<const float> key, std::span<float> centre) {
  std::ranges::transform(key, centre.begin(), [&](float x) {
    const auto is_dwarfed = [&](float y) { return kOutlierRatio * std::abs(y) < std::abs(x); };
    return std::isfinite(x) && 2 * std::ranges::count_if(key, is_dwarfed) >= std::ssize(key) ? x
                                                                                             : 0;
  });
}

void take_mean(const Converter& converter, const attnc_tensor& k, int64_t head, Range tokens,
               std::span<float> centre) {
  const int64_t samples = std::min(tokens.size(), kMostSamples);
  const auto count = static_cast<float>(samples);
  double mean_square = 0;
  for (int64_t n = 0; n < samples; ++n) {
    const std::span key = converter.widen(k, head, tokens.begin + (n * tokens.size() / samples));
    mean_square += square_of(key) / count;
    std::ranges::transform(centre, key, centre.begin(),
                           [&](float sum, float x) { return sum + (x / count); });
  }
  const double shared = square_of(centre);
  const double variance = (mean_square - shared) * count / (count - 1);
  if (!std::isfinite(variance) || shared < kLeastGain * variance) std::ranges::fill(centre, 0.0f);
}

}  // namespace

void choose_centres(const Converter& converter, const attnc_tensor& k, Range tokens,
                    std::vector<float>& centres) {
  const int64_t dim = k.shape[kColumn];
  centres.assign(k.shape[kHead] * dim, 0);
  for (int64_t head = 0; head < k.shape[kHead]; ++head) {
    const std::span centre = std::span(centres).subspan(head * dim, dim);
    if (tokens.size() == 1) take_outliers(converter.widen(k, head, tokens.begin), centre);
    if (tokens.size() > 1) take_mean(converter, k, head, tokens, centre);
  }
  if (std::ranges::all_of(centres, [](float x) { return x == 0; })) centres.clear();
}

}  // namespace attnc::runtime
