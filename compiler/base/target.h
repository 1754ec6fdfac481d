// Which of abi::kTargets a library is generated for, and which kernels they share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/abi/kernel_abi.h"

namespace attnc::compiler {

using CpuTarget = abi::TargetRow;
using abi::target_of;

/// The target that `id` takes its products in an arithmetic from, if it has any: the first with
/// the same instruction. That of f32 also supplies every kernel that is not a product.
std::optional<abi::Target> provider_of(abi::Target id, abi::Arithmetic arithmetic);

/// Adds the targets that these take kernels from, so that a user can force those too.
std::vector<CpuTarget> with_providers(const std::vector<CpuTarget>& targets);

/// Resolves names such as "avx2" or "host" into distinct targets of one architecture. An empty list
/// means every target of this machine's architecture. Throws std::invalid_argument.
std::vector<CpuTarget> parse_targets(const std::vector<std::string>& names);

constexpr bool is_cuda(abi::Target id) { return target_of(id).runs_on(abi::kCuda); }

/// sm_90a adds kernels on warp groups to those of sm_90.
constexpr abi::Target provider_of_warp_kernels(abi::Target id) {
  return id == abi::Target::sm_90a ? abi::Target::sm_90 : id;
}

/// Removes the names of CUDA targets from the list, and returns those targets in order.
std::vector<abi::Target> take_cuda_targets(std::vector<std::string>& names);

}  // namespace attnc::compiler
