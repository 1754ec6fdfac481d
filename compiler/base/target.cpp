#include "compiler/base/target.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <stdexcept>

namespace attnc::compiler {
namespace {

constexpr std::string_view kZen4 =
    "x86-64-linux-sse41-avx-avx2-fma-f16c-avx512-avx512_skylake-avx512_cannonlake-avx512_zen4";

constexpr auto kTargets = std::to_array<CpuTarget>({
    {abi::Target::x86_64, "x86-64-linux", 4, 16, false},
    {abi::Target::avx2, "x86-64-linux-sse41-avx-avx2-fma-f16c", 8, 16, true},
    {abi::Target::avx512, "x86-64-linux-sse41-avx-avx2-fma-f16c-avx512-avx512_skylake", 16, 32,
     true},
    // Halide has no feature for VNNI or bf16 alone. Only products are compiled for these two, and a
    // test checks that they use nothing else of Zen 4's.
    {abi::Target::avx512_vnni, kZen4, 16, 32, true},
    {abi::Target::avx512_bf16, kZen4, 16, 32, true},
    {abi::Target::arm64, "arm-64-linux", 4, 32, true},
});

/// Returns the best target that this machine can run.
abi::Target host_target() {
  return std::ranges::find_if(kTargets.rbegin(), kTargets.rend(), abi::suits_this_cpu,
                              &CpuTarget::id)
      ->id;
}

constexpr bool is_arm(abi::Target id) { return id == abi::Target::arm64; }

}  // namespace

const CpuTarget& target_of(abi::Target id) { return kTargets.at(static_cast<size_t>(id)); }

std::optional<abi::Target> provider_of(abi::Target id, abi::Arithmetic arithmetic) {
  using enum abi::Target;
  const bool vnni = id == avx512_vnni || id == avx512_bf16;
  const auto only_if = [](bool has, abi::Target from) {
    return has ? std::optional(from) : std::nullopt;
  };
  switch (arithmetic) {
    case abi::Arithmetic::f32: return vnni ? avx512 : id;
    case abi::Arithmetic::bf16: return only_if(id == avx512_bf16, id);
    case abi::Arithmetic::i16: return vnni ? avx512_vnni : only_if(id == avx2 || id == avx512, id);
    default: return only_if(vnni, avx512_vnni);
  }
}

std::vector<CpuTarget> with_providers(const std::vector<CpuTarget>& targets) {
  std::vector<std::string> names;
  for (const CpuTarget& target : targets) {
    names.emplace_back(target.name());
    for (const abi::Arithmetic arithmetic : abi::kArithmetics)
      names.emplace_back(abi::name_of(provider_of(target.id, arithmetic).value_or(target.id)));
  }
  return parse_targets(names);
}

std::vector<CpuTarget> parse_targets(const std::vector<std::string>& names) {
  std::vector<std::string_view> known;
  std::ranges::transform(kTargets, std::back_inserter(known), &CpuTarget::name);
  std::vector<std::string_view> wanted;
  for (const std::string& name : names) {
    wanted.push_back(name == "host" ? abi::name_of(host_target()) : name);
    if (std::ranges::find(known, wanted.back()) == known.end()) {
      throw std::invalid_argument(
          fmt::format("unknown target '{}'; the targets are {}, host, sm_80, sm_90 and sm_90a",
                      name, fmt::join(known, ", ")));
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
  for (const abi::Target id : {abi::Target::sm_80, abi::Target::sm_90, abi::Target::sm_90a}) {
    if (std::erase(names, abi::name_of(id)) > 0) targets.push_back(id);
  }
  return targets;
}

}  // namespace attnc::compiler
