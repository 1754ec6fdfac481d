#include "compiler/base/process.h"

#include <Halide.h>
#include <fmt/core.h>
#include <poll.h>
#include <sched.h>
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
#include <memory>
#include <sstream>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace attnc::compiler {
namespace {

int reap(pid_t pid) {
  int status = 0;
  while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

[[noreturn]] void run_job(const std::function<std::string()>& job, int pipe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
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

size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

Child::Child(const std::function<std::string()>& job) {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) throw std::system_error(errno, std::generic_category(), "pipe");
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
  if (pid_ > 0) {
    kill(pid_, SIGKILL);
    reap(pid_);
  }
}

std::string Child::wait(std::optional<Clock::time_point> deadline) {
  std::string report;
  for (;;) {
    const auto left =
        deadline ? std::max(*deadline - Clock::now(), {}) / std::chrono::milliseconds(1) : -1;
    pollfd readable = {pipe_, POLLIN, 0};
    const int ready = poll(&readable, 1, static_cast<int>(left));
    if (ready == 0) throw std::runtime_error("it ran out of time");
    if (ready < 0) throw std::system_error(errno, std::generic_category(), "waiting for a process");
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

void run_in_children(const std::vector<std::function<void()>>& jobs) {
  std::vector<std::unique_ptr<Child>> running;
  const auto finish_one = [&] {
    std::vector<pollfd> pipes(running.size());
    std::ranges::transform(running, pipes.begin(), [](const auto& child) {
      return pollfd{child->descriptor(), POLLIN, 0};
    });
    while (poll(pipes.data(), pipes.size(), -1) <= 0) {
    }
    const auto ended = std::ranges::find_if(pipes, [](const pollfd& p) { return p.revents != 0; });
    const auto child = running.begin() + (ended - pipes.begin());
    (*child)->wait();
    running.erase(child);
  };
  for (const auto& job : jobs) {
    if (running.size() >= usable_cores()) finish_one();
    running.push_back(std::make_unique<Child>([&] {
      job();
      return std::string();
    }));
  }
  while (!running.empty()) finish_one();
}

bool is_on_path(const std::string& program) {
  const char* const path = std::getenv("PATH");  // NOLINT(concurrency-mt-unsafe)
  std::istringstream directories(path ? path : "");
  for (std::string directory; std::getline(directories, directory, ':');) {
    if (access((std::filesystem::path(directory) / program).c_str(), X_OK) == 0) return true;
  }
  return false;
}

void run_program(std::vector<std::string> arguments) {
  std::vector<char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(), [](std::string& word) { return word.data(); });
  pid_t pid = 0;
  if (const int error = posix_spawnp(&pid, argv[0], nullptr, nullptr, argv.data(), environ)) {
    throw std::system_error(error, std::generic_category(), "cannot run " + arguments[0]);
  }
  if (reap(pid) != 0)
    throw std::runtime_error(fmt::format("the program '{}' failed", arguments[0]));
}

}  // namespace attnc::compiler
