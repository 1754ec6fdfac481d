// Work done in child processes.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace attnc::compiler {

using Clock = std::chrono::steady_clock;

/// Runs a function in a forked copy of this process, which dies with its owner.
class Child {
 public:
  explicit Child(const std::function<std::string()>& job);
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  /// Returns the job's result. Throws std::runtime_error if the job threw, crashed or missed the
  /// deadline, or if a signal handler ran.
  std::string wait(std::optional<Clock::time_point> deadline = std::nullopt);

  /// This descriptor becomes readable when the job is ending.
  int descriptor() const { return pipe_; }

 private:
  pid_t pid_ = -1;
  int pipe_ = -1;
};

/// Runs each job in a Child, as many at a time as the affinity mask and the CPU quota allow.
/// Returns their results in order.
std::vector<std::string> run_in_children(
    const std::vector<std::function<std::string()>>& jobs,
    const std::function<void(size_t done, size_t total)>& on_progress);

std::optional<std::filesystem::path> find_on_path(const std::string& program);

/// Runs a program found on PATH, with no shell. Throws std::runtime_error unless it exits with 0.
void run_program(std::vector<std::string> arguments);

}  // namespace attnc::compiler
