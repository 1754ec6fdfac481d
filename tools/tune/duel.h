// Two libraries timed in turn, in a child process, so that a crash or a hang costs one candidate.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "compiler/base/process.h"
#include "tools/measure/workload.h"

namespace attnc::tools {

/// The challenger's speed over the champion's in each round.
class Ratios {
 public:
  void add(double ratio);
  size_t rounds() const { return sorted_.size(); }
  double median() const;

  /// Slow enough that further rounds would be wasted. The fewer so far, the slower it must be.
  bool is_hopeless() const;
  /// The median is at least `gain`, and a sign test puts it above 1 with 95% confidence.
  bool is_clearly_above(double gain) const;

 private:
  std::vector<double> sorted_;
};

struct Verdict {
  struct Seconds {
    double champion, challenger;
  };

  Ratios ratios;                 ///< Each a geometric mean over the workloads.
  std::vector<Seconds> medians;  ///< For each workload.
};

struct Duel {
  /// Checks the challenger against the reference, then times both. Throws std::runtime_error if it
  /// is wrong, crashes or misses the deadline.
  Verdict run(const LoadedLibrary& champion, const LoadedLibrary& challenger) const;

  std::vector<Workload*> workloads;
  int threads = 1;
  size_t rounds = 1;                          ///< At most.
  compiler::Clock::time_point last_round_by;  ///< No round but the first begins after this.
  std::optional<compiler::Clock::time_point> deadline;
};

}  // namespace attnc::tools
