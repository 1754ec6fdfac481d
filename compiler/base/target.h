// The machines that kernels are generated for.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/abi/kernel_abi.h"

namespace attnc::compiler {

struct CpuTarget {
  abi::Target id;
  std::string_view halide;  ///< Halide's name for the architecture and its features.
  int lanes;                ///< f32 values in a vector register.
  int registers;            ///< Vector registers.
  bool fused_multiply_add;

  std::string_view name() const { return abi::name_of(id); }
  int vectors_in(int width) const { return (width + lanes - 1) / lanes; }
  /// Whether one instruction both multiplies and adds.
  bool fuses(abi::Arithmetic arithmetic) const {
    return is_integer(arithmetic) ? id == abi::Target::avx512_vnni : fused_multiply_add;
  }
};

/// The target that `id` takes its products in an arithmetic from, if it has any. That of f32 also
/// supplies every kernel that is not a product.
std::optional<abi::Target> provider_of(abi::Target id, abi::Arithmetic arithmetic);

/// Adds the targets that these take kernels from, so that a user can force those too.
std::vector<CpuTarget> with_providers(const std::vector<CpuTarget>& targets);

const CpuTarget& target_of(abi::Target id);

/// Resolves names such as "avx2" or "host" into distinct targets of one architecture. An empty list
/// means every target of this machine's architecture. Throws std::invalid_argument.
std::vector<CpuTarget> parse_targets(const std::vector<std::string>& names);

constexpr bool is_cuda(abi::Target id) { return id >= abi::Target::sm_80; }

/// sm_90a adds kernels on warp groups to those of sm_90.
constexpr abi::Target provider_of_warp_kernels(abi::Target id) {
  return std::min(id, abi::Target::sm_90);
}

/// Removes the names of CUDA targets from the list, and returns those targets in order.
std::vector<abi::Target> take_cuda_targets(std::vector<std::string>& names);

}  // namespace attnc::compiler
