#include "compiler/base/target.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <stdexcept>

namespace attnc::compiler {

using abi::kTargets;

std::optional<abi::Target> provider_of(abi::Target id, abi::Arithmetic arithmetic) {
  const CpuTarget& target = target_of(id);
  if (is_cuda(id) && arithmetic == abi::Arithmetic::f32) return id;
  if (target.forms[arithmetic] == abi::Form::none) return std::nullopt;
  const auto provides = [&](const CpuTarget& other) {
    return other.runs_on(target.needs) && other.lanes == target.lanes &&
           other.forms[arithmetic] == target.forms[arithmetic];
  };
  return std::ranges::find_if(kTargets, provides)->id;
}

std::vector<CpuTarget> with_providers(const std::vector<CpuTarget>& targets) {
  std::vector<std::string> names;
  for (const CpuTarget& target : targets) {
    names.emplace_back(target.name);
    for (const abi::Arithmetic arithmetic : abi::kArithmetics)
      names.emplace_back(abi::name_of(provider_of(target.id, arithmetic).value_or(target.id)));
  }
  return parse_targets(names);
}

std::vector<CpuTarget> parse_targets(const std::vector<std::string>& names) {
  const CpuTarget& host = *std::ranges::find_if(kTargets.rbegin(), kTargets.rend(),
                                                abi::suits_this_cpu, &CpuTarget::id);
  const auto architecture = [](const CpuTarget& t) { return t.needs & (abi::kX86 | abi::kArm); };
  const auto means = [&](const std::string& name, const CpuTarget& target) {
    return !is_cuda(target.id) && (name == "host" ? target.id == host.id : name == target.name);
  };
  for (const std::string& name : names) {
    if (std::ranges::none_of(kTargets, [&](const CpuTarget& t) { return means(name, t); })) {
      throw std::invalid_argument(fmt::format("unknown target '{}'; the targets are {} and host",
                                              name, fmt::join(abi::kTargetNames, ", ")));
    }
  }
  std::vector<CpuTarget> targets;
  std::ranges::copy_if(kTargets, std::back_inserter(targets), [&](const CpuTarget& target) {
    return names.empty() ? architecture(target) == architecture(host)
                         : std::ranges::any_of(names, [&](auto& n) { return means(n, target); });
  });
  if (architecture(targets.front()) != architecture(targets.back()))
    throw std::invalid_argument("arm64 and x86 cannot share a library; generate one for each");
  return targets;
}

std::vector<abi::Target> take_cuda_targets(std::vector<std::string>& names) {
  std::vector<abi::Target> targets;
  for (const abi::TargetRow& target : kTargets) {
    if (is_cuda(target.id) && std::erase(names, target.name) > 0) targets.push_back(target.id);
  }
  return targets;
}

}  // namespace attnc::compiler
