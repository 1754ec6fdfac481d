#include "runtime/threads/cores.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "runtime/base/range.h"

namespace attnc::runtime {
namespace {

int quota_of(const std::string& directory) {
  int64_t quota = 0;  // "max" and -1 mean none
  int64_t period = 0;
  if (!(std::ifstream(directory + "/cpu.max") >> quota >> period)) {
    std::ifstream(directory + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(directory + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? i32(ceil_div(quota, period)) : 0;
}

int tighter(int a, int b) { return a == 0 || b == 0 ? a + b : std::min(a, b); }

int own_cgroup_cores() noexcept try {
  int cores = 0;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // id:controllers:path
    const size_t first = line.find(':') + 1;
    const size_t second = line.find(':', first);
    const std::string controllers = line.substr(first, second - first);
    if (controllers.empty() || ("," + controllers + ",").find(",cpu,") != std::string::npos) {
      cores =
          tighter(cores, cgroup_cores("/sys/fs/cgroup/" + controllers, line.substr(second + 1)));
    }
  }
  return cores;
} catch (const std::exception&) {
  return 0;
}

}  // namespace

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

int cgroup_cores(const std::string& root, const std::string& group) {
  const int own = quota_of(root + group);
  const size_t slash = group.rfind('/');
  return slash == std::string::npos ? own
                                    : tighter(own, cgroup_cores(root, group.substr(0, slash)));
}

int available_cores() {
  static const int quota = own_cgroup_cores();
  cpu_set_t mask;
  const int cores = sched_getaffinity(0, sizeof(mask), &mask) == 0
                        ? CPU_COUNT(&mask)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return std::clamp(tighter(cores, quota), 1, CPU_SETSIZE);
}

}  // namespace attnc::runtime
