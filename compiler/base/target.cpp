#include "compiler/base/target.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <stdexcept>

namespace attnc::compiler {
namespace {

constexpr auto kTargets = std::to_array<CpuTarget>({
    {abi::Target::x86_64, "x86-64-linux", 4, 16, false},
    {abi::Target::avx2, "x86-64-linux-sse41-avx-avx2-fma-f16c", 8, 16, true},
    {abi::Target::avx512, "x86-64-linux-sse41-avx-avx2-fma-f16c-avx512-avx512_skylake", 16, 32,
     true},
    {abi::Target::arm64, "arm-64-linux", 4, 32, true},
});

/// Returns the best target that this machine can run.
abi::Target host_target() {
  return std::ranges::find_if(kTargets.rbegin(), kTargets.rend(), abi::can_run, &CpuTarget::id)->id;
}

constexpr bool is_arm(abi::Target id) { return id == abi::Target::arm64; }

}  // namespace

const CpuTarget& target_of(abi::Target id) { return kTargets.at(static_cast<size_t>(id)); }

std::vector<CpuTarget> parse_targets(const std::vector<std::string>& names) {
  std::vector<std::string_view> known;
  std::ranges::transform(kTargets, std::back_inserter(known), &CpuTarget::name);
  std::vector<std::string_view> wanted;
  for (const std::string& name : names) {
    wanted.push_back(name == "host" ? abi::name_of(host_target()) : name);
    if (std::ranges::find(known, wanted.back()) == known.end()) {
      throw std::invalid_argument(
          fmt::format("unknown target '{}'; the targets are {}, host, sm_80 and sm_90", name,
                      fmt::join(known, ", ")));
    }
  }
  std::vector<CpuTarget> targets;
  std::ranges::copy_if(kTargets, std::back_inserter(targets), [&](const CpuTarget& target) {
    return wanted.empty() ? is_arm(target.id) == is_arm(host_target())
                          : std::ranges::find(wanted, target.name()) != wanted.end();
  });
  if (is_arm(targets.front().id) != is_arm(targets.back().id))
    throw std::invalid_argument("arm64 and x86 cannot share a library; generate one for each");
  return targets;
}

std::vector<abi::Target> take_cuda_targets(std::vector<std::string>& names) {
  std::vector<abi::Target> targets;
  for (const abi::Target id : {abi::Target::sm_80, abi::Target::sm_90}) {
    if (std::erase(names, abi::name_of(id)) > 0) targets.push_back(id);
  }
  return targets;
}

}  // namespace attnc::compiler
