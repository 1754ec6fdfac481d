// Counts the cores that this process may use.
#pragma once

#include <string>

namespace attnc::runtime {

/// How many cores the cgroup files under `root` allow a process in `group`, or 0 for no limit.
int cgroup_cores(const std::string& root, const std::string& group);

/// The cores that this process may use, given its affinity mask and its cgroup's CPU quota.
int available_cores();

/// Tells the core that this is a spin loop.
void relax();

}  // namespace attnc::runtime
