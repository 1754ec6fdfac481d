// Times the best library so far (the champion) and a candidate (the challenger) in alternation.
// This runs in a child process, so a crash or a hang loses only that candidate.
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

  /// Whether the challenger is too slow to be worth more rounds. After few rounds it must be much
  /// slower.
  bool is_hopeless() const;
  /// Whether the median is at least `gain`, and a sign test puts it above 1 with 95% confidence.
  bool is_clearly_above(double gain) const;

 private:
  std::vector<double> sorted_;
};

struct Verdict {
  struct Seconds {
    double champion, challenger;
  };

  Ratios ratios;                 ///< Each ratio is a geometric mean over the workloads.
  std::vector<Seconds> medians;  ///< One pair for each workload.
};

struct Duel {
  /// Checks the challenger against the reference, then times both. Throws std::runtime_error if it
  /// is wrong, crashes or misses the deadline.
  Verdict run(const LoadedLibrary& champion, const LoadedLibrary& challenger) const;

  std::vector<Workload*> workloads;
  int threads = 1;
  size_t rounds = 1;                          ///< The most rounds to run.
  compiler::Clock::time_point last_round_by;  ///< Only the first round may begin after this time.
  std::optional<compiler::Clock::time_point> deadline;
};

}  // namespace attnc::tools
