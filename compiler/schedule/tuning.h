// Which entries of tuning files apply to a spec.
#pragma once

#include <string>
#include <vector>

#include "compiler/schedule/tuning_file.h"
#include "dsl/language/spec.h"

namespace attnc::compiler {

/// Changes with the expressions and params, which are what a kernel's speed depends on.
std::string spec_hash(const dsl::Spec& spec);

struct ChosenTuning {
  Schedules schedules;
  std::vector<std::string> warnings;  ///< Each reads "file:line:column: warning: ...".
};

/// The entry that suits each of a spec's kernels best: one for this very spec before another's,
/// then one from `machine`, then the later. A poorer match is still sound, so it only warns.
/// CUDA kernels are generated away from their GPU, so no machine is the wrong one for them.
ChosenTuning choose_tuning(const std::vector<TuningEntry>& entries, const dsl::Spec& spec,
                           const std::vector<abi::Target>& targets, const std::string& machine);

}  // namespace attnc::compiler
