#include "runtime/bindings/python/native/signals.h"

#include <nanobind/nanobind.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <optional>

#include "runtime/base/float_mode.h"

namespace attnc::python {
namespace {

// Only the main thread touches this. It is set aside so that the call unwinds with no error
// pending.
std::optional<nanobind::python_error> interruption;

int32_t run_handlers(void* /*context*/) {
  // Taking the GIL may cost another thread's whole time slice, so it is done rarely.
  constexpr std::chrono::milliseconds kInterval(100);
  thread_local std::chrono::steady_clock::time_point due;
  const auto now = std::chrono::steady_clock::now();
  if (now < due) return 0;
  due = now + kInterval;
  // Python runs handlers on the main thread alone. glibc 2.28 has no gettid.
  if (syscall(SYS_gettid) != getpid()) return 0;

  const runtime::FloatMode mode(runtime::FloatMode::kKept);
  const nanobind::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() == 0) return 0;
  interruption.emplace();
  return 1;
}

}  // namespace

attnc_interrupt interrupt_on_signal() { return {run_handlers, nullptr}; }

void restore_interruption() {
  if (interruption) interruption->restore();
  interruption.reset();
}

}  // namespace attnc::python
