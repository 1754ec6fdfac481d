#include "runtime/cpu/layer/rotary.h"

#include <cmath>

#include "runtime/base/error.h"

namespace attnc::runtime {

Rotary::Rotary(const attnc_layer_config& config, int64_t heads, int64_t head_dim)
    : heads_(heads), head_dim_(head_dim), interleaved_(config.rotary == ATTNC_ROTARY_INTERLEAVED) {
  if (config.rotary == ATTNC_ROTARY_NONE) {
    require(config.rotary_base == 0 && config.rotary_dim == 0 && !config.rotary_frequencies,
            "a rotary option is set, but rotary is ATTNC_ROTARY_NONE");
    return;
  }
  require(interleaved_ || config.rotary == ATTNC_ROTARY_HALVES,
          "rotary is {}; it must be one of the ATTNC_ROTARY constants", config.rotary);
  const int64_t dim = config.rotary_dim == 0 ? head_dim : config.rotary_dim;
  require(dim > 0 && dim <= head_dim && dim % 2 == 0,
          "rotary_dim is {}; it must be even, and at most the head dimension of {}", dim, head_dim);
  const double base = config.rotary_base == 0 ? 10000 : config.rotary_base;
  require(base > 0 && std::isfinite(base), "rotary_base is {}; it must be positive and finite",
          base);
  for (int64_t i = 0; i < dim / 2; ++i) {
    frequencies_.push_back(
        config.rotary_frequencies
            ? config.rotary_frequencies[i]
            : std::pow(base, -2.0 * static_cast<double>(i) / static_cast<double>(dim)));
    require(std::isfinite(frequencies_.back()), "rotary_frequencies[{}] is not finite", i);
  }
}

int64_t Rotary::source_row(int64_t x) const {
  const int64_t pairs = std::ssize(frequencies_);
  const int64_t d = x % head_dim_;
  if (!interleaved_ || x >= heads_ * head_dim_ || d >= 2 * pairs) return x;
  return x - d + (2 * (d % pairs)) + (d / pairs);
}

Rotary::Scratch::Scratch(Arena& arena, const Rotary& rotary, const Backend& backend)
    : stride(backend.padded(std::ssize(rotary.frequencies_))),
      first(arena.take<const void*>(rotary.heads_)),
      second(arena.take<const void*>(rotary.heads_)),
      cos_rows(arena.take<const void*>(rotary.heads_)),
      sin_rows(arena.take<const void*>(rotary.heads_)),
      cos(arena.take<float>(stride)),
      sin(arena.take<float>(stride)),
      spare(arena.take<float>(rotary.heads_, stride)) {}

// NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes through the row tables.
void Rotary::apply(const abi::TargetKernels& kernels, const Scratch& scratch, float* qkv,
                   int64_t position) const {
  const int64_t pairs = std::ssize(frequencies_);
  for (int64_t i = 0; i < pairs; ++i) {
    // In f32 the angle would be off by a hundredth of a radian at 100,000 tokens.
    const double angle = static_cast<double>(position) * frequencies_[i];
    scratch.cos[i] = static_cast<float>(std::cos(angle));
    scratch.sin[i] = static_cast<float>(std::sin(angle));
  }
  for (int64_t h = 0; h < heads_; ++h) {
    scratch.first[h] = qkv + (h * head_dim_);
    scratch.second[h] = qkv + (h * head_dim_) + pairs;
    scratch.cos_rows[h] = scratch.cos;
    scratch.sin_rows[h] = scratch.sin;
  }
  call(kernels.rotate, {scratch.first, scratch.second, scratch.cos_rows, scratch.sin_rows,
                        scratch.spare, i32(scratch.stride), i32(heads_), i32(pairs)});
}

}  // namespace attnc::runtime
