#include "compiler/base/signals.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

namespace attnc::compiler {
namespace {

constexpr std::array kDeferred = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};

std::atomic<int> noted_signal = 0;
std::mutex deferrals_mutex;
int deferrals = 0;
std::array<struct sigaction, kDeferred.size()> former_actions;

void restore_actions() {
  for (size_t i = 0; i < kDeferred.size(); ++i)
    sigaction(kDeferred[i], &former_actions[i], nullptr);
}

}  // namespace

DeferredSignals::DeferredSignals() {
  const std::scoped_lock lock(deferrals_mutex);
  if (deferrals++ > 0) return;
  // Without SA_RESTART, a call that blocks fails, and so unwinds the stack.
  struct sigaction note = {};
  note.sa_handler = [](int signal) { noted_signal = signal; };
  for (size_t i = 0; i < kDeferred.size(); ++i) {
    sigaction(kDeferred[i], nullptr, &former_actions[i]);
    if (former_actions[i].sa_handler != SIG_IGN) sigaction(kDeferred[i], &note, nullptr);
  }
}

DeferredSignals::~DeferredSignals() {
  const std::scoped_lock lock(deferrals_mutex);
  if (--deferrals > 0) return;
  restore_actions();
  if (const int signal = noted_signal.exchange(0)) kill(getpid(), signal);
}

bool DeferredSignals::pending() { return noted_signal != 0; }

void DeferredSignals::forget_inherited() {
  if (deferrals > 0) restore_actions();
  deferrals = 0;
  noted_signal = 0;
}

}  // namespace attnc::compiler
