// The checks of the calls that take attention's results: the backward pass, and merging.
#pragma once

#include <array>
#include <span>

#include "runtime/call/problem.h"

namespace attnc::runtime {

/// Checks all but d_params.
void check_gradients(const attnc_attention_args& args, const attnc_gradient_args& gradients);

/// The entries of d_params, checked but for their data.
struct WantedParams {
  WantedParams(const attnc_library& library, const Problem& problem,
               const attnc_gradient_args& gradients);

  std::span<const attnc_param_gradient> list;
  std::array<int32_t, abi::kMaxParams> indices{};  ///< Each entry's place among the library's.
  std::array<int64_t, abi::kMaxParams> elements{};
};

void check_data(std::span<const attnc_param_gradient> d_params);

void check_merge(const attnc_merge_args& args);

}  // namespace attnc::runtime
