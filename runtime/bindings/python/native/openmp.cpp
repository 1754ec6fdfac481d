// Running on PyTorch's OpenMP threads, where that is safe.
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <fstream>
#include <sstream>

#include "runtime/bindings/python/native/torch.h"
#include "runtime/bindings/shared/openmp.h"
#include "runtime/threads/pool.h"

namespace attnc::python {
namespace {

bindings::OpenMp openmp;

// GNU's OpenMP in a forked child would wait forever for threads that only the parent has.
std::atomic<bool> forked = false;

// The first call of attnc_default_threads holds a lock, which no thread may have at the fork.
void before_fork() noexcept { attnc_default_threads(); }
[[maybe_unused]] const int fork_handlers =
    pthread_atfork(before_fork, nullptr, []() noexcept { forked = true; });

/// Whether this process was forked and has not called exec since. The handlers above miss a fork
/// that came before this module was imported.
bool began_as_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // Linux calls it PF_FORKNOEXEC.
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  // The flags are the seventh field after the program's name, which may hold any character.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int skipped = 0; skipped < 6; ++skipped) fields >> line;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

void parallel_for(void* /*context*/, int32_t count, void (*task)(void*, int32_t), void* data) {
  const int32_t team = openmp.is_found() && !forked ? openmp.team_size() : 0;
  if (team == 0 || count > team) {
    runtime::run_on_pool(count, task, data);
  } else {
    openmp.run(team, count, task, data);
  }
}

}  // namespace

bool find_openmp(const std::string& library) {
  void* const handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return handle && !began_as_fork() && openmp.find_in(handle);
}

attnc_executor openmp_executor() { return {parallel_for, nullptr}; }

}  // namespace attnc::python
