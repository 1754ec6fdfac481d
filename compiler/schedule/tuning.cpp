#include "compiler/schedule/tuning.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>

#include "compiler/base/hash.h"

namespace attnc::compiler {

// Files store this, so it must not change: it hashes the tree with its operators by number.
std::string spec_hash(const dsl::Spec& spec) {
  std::string text;
  for (const dsl::Expression* expression : {&spec.score, &spec.mask}) {
    for (const dsl::Node& node : *expression) {
      text +=
          fmt::format("{}({}){:a},{} ", static_cast<int>(node.op), fmt::join(node.operands, ","),
                      node.value, node.param < 0 ? "" : spec.params[node.param].name);
      if (node.param >= 0) text += fmt::format("{:a} ", spec.params[node.param].default_value);
    }
    text += ';';
  }
  return spec.score.empty() && spec.mask.empty() ? "plain" : fmt::format("{:016x}", hash_of(text));
}

ChosenTuning choose_tuning(const std::vector<TuningEntry>& entries, const dsl::Spec& spec,
                           const std::vector<abi::Target>& targets, const std::string& machine) {
  const std::string hash = spec_hash(spec);
  const auto best_for = [&](const KernelId& kernel) {
    const auto rank = [&](const TuningEntry& e) {
      return std::tuple(e.kernel == kernel, e.spec_hash == hash, e.machine == machine,
                        e.spec == spec.name, &e);
    };
    const auto best = std::ranges::max_element(entries, {}, rank);
    return best != entries.end() && best->kernel == kernel ? &*best : nullptr;
  };
  ChosenTuning chosen;
  const auto warn = [&](const TuningEntry& entry, const std::string& message) {
    chosen.warnings.push_back(fmt::format("{}:1: warning: {}", entry.origin, message));
  };

  for (const abi::Target target : targets) {
    for (const KernelId& kernel : kernels_of(spec, target)) {
      const TuningEntry* const best = best_for(kernel);
      if (!best || chosen.schedules.contains(kernel)) continue;
      chosen.schedules[kernel] = best->schedule;
      if (best->machine != machine && !is_cuda(target)) {
        warn(*best, fmt::format("{} was tuned on another machine, {}, and this is {}; it is used, "
                                "but may be slower than the default",
                                kernel.text(), best->machine, machine));
      }
      if (best->spec_hash != hash) {
        warn(*best,
             fmt::format(
                 "{} was tuned for {} spec, '{}'; it is used, but tune again for the best speed",
                 kernel.text(), best->spec == spec.name ? "an older version of this" : "another",
                 best->spec));
      }
    }
  }
  if (chosen.schedules.empty() && !entries.empty()) {
    warn(entries.front(), fmt::format("no entry is for a kernel that is generated here (this one "
                                      "is for {}), so every schedule is the default",
                                      entries.front().kernel.text()));
  }
  return chosen;
}

}  // namespace attnc::compiler
