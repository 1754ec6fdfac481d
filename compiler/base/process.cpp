#include "compiler/base/process.h"

#include <Halide.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <sstream>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "compiler/base/signals.h"
#include "runtime/threads/cores.h"

namespace attnc::compiler {
namespace {

/// A parent that ignores SIGCHLD passes that on, and the kernel then discards exit statuses.
void keep_exit_statuses() {
  struct sigaction action = {};
  sigaction(SIGCHLD, nullptr, &action);
  if (action.sa_handler == SIG_IGN) action.sa_handler = SIG_DFL;
  action.sa_flags &= ~SA_NOCLDWAIT;
  sigaction(SIGCHLD, &action, nullptr);
}

void stop(pid_t pid, int signal) {
  kill(pid, signal);
  while (waitpid(pid, nullptr, 0) < 0 && errno == EINTR) {
  }
}

/// Returns a child's exit status. If a deferred signal arrives first, kills the child and throws.
int reap(pid_t pid) {
  int status = 0;
  while (waitpid(pid, &status, 0) < 0) {
    if (errno != EINTR)
      throw std::system_error(errno, std::generic_category(), "waiting for a process");
    if (!DeferredSignals::pending()) continue;
    stop(pid, SIGTERM);
    throw Interrupted();
  }
  return status;
}

/// Returns the index of a pipe that has data or has been closed.
size_t wait_for_any(std::vector<pollfd> pipes, std::optional<Clock::time_point> deadline) {
  // A signal that comes just before the poll does not end it, so no poll may last long.
  constexpr std::chrono::milliseconds kLongestPoll(100);
  for (;;) {
    if (DeferredSignals::pending()) throw Interrupted();
    const Clock::duration left = deadline ? *deadline - Clock::now() : kLongestPoll;
    const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(
        std::clamp<Clock::duration>(left, {}, kLongestPoll));
    if (poll(pipes.data(), pipes.size(), static_cast<int>(timeout.count())) < 0)
      throw std::system_error(errno, std::generic_category(), "waiting for a process");
    const auto ready = std::ranges::find_if(pipes, [](const pollfd& p) { return p.revents != 0; });
    if (ready != pipes.end()) return ready - pipes.begin();
    if (left <= Clock::duration()) throw std::runtime_error("it ran out of time");
  }
}

[[noreturn]] void run_job(const std::function<std::string()>& job, int pipe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  DeferredSignals::forget_inherited();
  std::string report;
  int status = 0;
  try {
    report = job();
  } catch (const std::exception& error) {
    report = error.what();
    status = 1;
  } catch (const Halide::Error& error) {
    report = error.what();
    status = 1;
  }
  const bool sent = write(pipe, report.data(), report.size()) == std::ssize(report);
  _exit(sent ? status : 1);
}

}  // namespace

Child::Child(const std::function<std::string()>& job) {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) throw std::system_error(errno, std::generic_category(), "pipe");
  keep_exit_statuses();
  pid_ = fork();
  if (pid_ == 0) run_job(job, ends[1]);
  const int cause = errno;
  close(ends[1]);
  pipe_ = ends[0];
  if (pid_ < 0) {
    close(pipe_);
    throw std::system_error(cause, std::generic_category(), "cannot start a process");
  }
}

Child::~Child() {
  close(pipe_);
  if (pid_ > 0) stop(pid_, SIGKILL);
}

std::string Child::wait(std::optional<Clock::time_point> deadline) {
  std::string report;
  for (;;) {
    wait_for_any({{pipe_, POLLIN, 0}}, deadline);
    std::array<char, 4096> chunk{};
    const ssize_t size = read(pipe_, chunk.data(), chunk.size());
    if (size <= 0) break;
    report.append(chunk.data(), size);
  }
  const int status = reap(std::exchange(pid_, -1));
  if (WIFSIGNALED(status)) {
    throw std::runtime_error(fmt::format("a child process died of signal {}", WTERMSIG(status)));
  }
  if (WEXITSTATUS(status) != 0) throw std::runtime_error(report);
  return report;
}

std::vector<std::string> run_in_children(const std::vector<std::function<std::string()>>& jobs,
                                         const std::function<void(size_t, size_t)>& on_progress) {
  std::vector<std::string> results(jobs.size());
  std::map<size_t, Child> running;
  for (size_t started = 0, done = 0; done < jobs.size(); ++done) {
    for (; started < jobs.size() && std::ssize(running) < runtime::available_cores(); ++started)
      running.try_emplace(started, jobs[started]);
    std::vector<pollfd> pipes(running.size());
    std::ranges::transform(running, pipes.begin(), [](const auto& child) {
      return pollfd{child.second.descriptor(), POLLIN, 0};
    });
    const auto child =
        std::next(running.begin(), static_cast<ptrdiff_t>(wait_for_any(pipes, std::nullopt)));
    results[child->first] = child->second.wait();
    running.erase(child);
    if (on_progress) on_progress(done + 1, jobs.size());
  }
  return results;
}

std::optional<std::filesystem::path> find_on_path(const std::string& program) {
  const char* const path = std::getenv("PATH");  // NOLINT(concurrency-mt-unsafe)
  std::istringstream directories(path ? path : "");
  for (std::string directory; std::getline(directories, directory, ':');) {
    std::filesystem::path file = std::filesystem::path(directory) / program;
    if (access(file.c_str(), X_OK) == 0) return file;
  }
  return std::nullopt;
}

void run_program(std::vector<std::string> arguments) {
  std::vector<char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(), [](std::string& word) { return word.data(); });
  keep_exit_statuses();
  pid_t pid = 0;
  if (const int error = posix_spawnp(&pid, argv[0], nullptr, nullptr, argv.data(), environ)) {
    throw std::system_error(error, std::generic_category(), "cannot run " + arguments[0]);
  }
  if (reap(pid) != 0)
    throw std::runtime_error(fmt::format("the program '{}' failed", arguments[0]));
}

}  // namespace attnc::compiler
