// What this machine can run.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/kernel_abi.h"

namespace attnc::runtime {

/// Whether the CPU has a target's instructions, and the system saves its registers.
bool can_run(abi::Target target);

/// How many cores the cgroup files under `root` allow a process in `group`. 0 if any number.
int cgroup_cores(const std::string& root, const std::string& group);

/// Tells the core that this is a spin loop.
void relax();

}  // namespace attnc::runtime
