#include "compiler/base/machine.h"

#include <fmt/format.h>
#include <unistd.h>

#include <fstream>
#include <map>

namespace attnc::compiler {
namespace {

int64_t cache_size(int which, int64_t if_unknown) {
  const int64_t bytes = sysconf(which);
  return bytes > 0 ? bytes : if_unknown;
}

}  // namespace

Machine this_machine() {
  std::map<std::string, std::string> facts;
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();) {
    const size_t colon = line.find(": ");
    if (colon != std::string::npos) facts[line.substr(0, line.find('\t'))] = line.substr(colon + 2);
  }
  return {fmt::format("{} (family {}, model {})", facts["model name"], facts["cpu family"],
                      facts["model"]),
          cache_size(_SC_LEVEL1_DCACHE_SIZE, 32 << 10),
          cache_size(_SC_LEVEL2_CACHE_SIZE, 512 << 10)};
}

}  // namespace attnc::compiler
