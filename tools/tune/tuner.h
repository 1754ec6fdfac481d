// Finds the best schedule of one kernel for some shapes, within a deadline.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compiler/base/files.h"
#include "tools/measure/loaded_library.h"
#include "tools/tune/duel.h"
#include "tools/tune/journal.h"
#include "tools/tune/search.h"

namespace attnc::tools {

/// A kernel, and the shapes that run on it. The tuner minimises the geometric mean of their times.
struct Assignment {
  compiler::KernelId kernel;
  std::vector<Shape> shapes;
  compiler::Schedule start;
  /// The schedule that the output file already has. It is tried first.
  std::optional<compiler::Schedule> incumbent;
};

/// Groups shapes by kernel. Throws std::runtime_error if the spec has no kernel for one.
std::vector<Assignment> assign(const dsl::Spec& spec, const std::vector<Shape>& shapes,
                               abi::Target target);

struct Tuned {
  struct Timing {
    Shape shape;
    double default_seconds, best_seconds, flop, bytes;
  };

  compiler::Schedule schedule;
  double gain;  ///< Exactly 1 if the default stays.
  size_t tried;
  std::vector<Timing> timings;
  bool replaces_saved;  ///< False if time ran out before the incumbent could be judged.
};

class Tuner {
 public:
  struct Settings {
    dsl::Spec spec;
    std::vector<std::string> params;
    int threads;
    Search::Scope scope;
    std::string machine = compiler::this_machine().name;  ///< The name of the CPU or the GPU.
    /// This is called after each trial, with any message for the user. It may throw to stop the
    /// run, and that trial is then not recorded.
    std::function<void(size_t tried, const std::string& news)> on_progress;
  };

  Tuner(const Settings& settings, Assignment assignment, Journal& journal);

  /// Overruns the deadline by at most the time to compile the default and time it once.
  Tuned run(compiler::Clock::time_point deadline);

 private:
  using Schedule = compiler::Schedule;

  /// Throws std::runtime_error if the compiler fails or misses the deadline.
  LoadedLibrary load(const Schedule& schedule,
                     std::optional<compiler::Clock::time_point> deadline = std::nullopt);
  /// Returns whether the earlier run had finished its search.
  bool resume();
  void search_until(compiler::Clock::time_point end);
  void attempt(const Schedule& candidate, compiler::Clock::time_point end);
  Tuned confirm(compiler::Clock::time_point deadline, const Verdict& baseline);
  Duel duel(size_t rounds, compiler::Clock::time_point end) const;

  const Settings& settings_;
  Assignment assignment_;
  Journal& journal_;
  std::string journal_key_;
  Search search_;
  dsl::Spec spec_;
  compiler::TemporaryDirectory objects_;         // The cache, unless the user has chosen one.
  std::map<std::string, LoadedLibrary> loaded_;  // By the knobs that differ from the default.
  LoadedLibrary default_;
  ParamValues params_;
  std::vector<std::unique_ptr<Workload>> workloads_;
  compiler::Clock::duration one_duel_{};  // The time of a one-round duel, with its check.
  compiler::Clock::duration one_round_{};
};

}  // namespace attnc::tools
