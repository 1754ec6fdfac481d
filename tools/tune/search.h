// Decides the order in which schedules are tried. It times nothing itself.
//
// An axis is one knob, or two that only improve together. The search tries every change of one axis
// of the best schedule so far, and when none of those wins, every change of two.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compiler/schedule/space.h"

namespace attnc::tools {

class Search {
 public:
  using Schedule = compiler::Schedule;

  struct Scope {
    bool exhaustive = false;        ///< Whether to go on to changes of any number of axes.
    std::vector<std::string> held;  ///< Knobs that keep their starting value.
  };

  Search(const compiler::KernelId& kernel, const Schedule& start, compiler::Machine machine,
         const Scope& scope);

  /// Returns a promising schedule that has not been tried, if one is left.
  std::optional<Schedule> next();

  /// Marks a schedule as tried. If it won against `best()`, it becomes the best.
  void record(const Schedule& schedule, bool won);

  bool has_tried(const Schedule& schedule) const {
    return tried_.contains(compiler::text_of(schedule));
  }
  size_t tried() const { return tried_.size() - 1; }
  const Schedule& best() const { return best_; }

 private:
  struct Axis {
    std::vector<size_t> knobs;
    std::vector<std::vector<int>> settings;
  };

  void enqueue(const Schedule& from, size_t first_axis, size_t changes);

  compiler::KernelId kernel_;
  compiler::Machine machine_;
  Schedule best_;
  std::vector<Axis> axes_;
  size_t radius_ = 0, max_radius_;
  std::set<std::string> tried_;
  std::deque<Schedule> queue_;
};

}  // namespace attnc::tools
