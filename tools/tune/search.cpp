#include "tools/tune/search.h"

#include <algorithm>
#include <random>
#include <utility>

namespace attnc::tools {
namespace {

std::vector<int> values_of(compiler::Schedule schedule, const std::vector<size_t>& which) {
  const std::vector<compiler::Knob> knobs = compiler::knobs_of(schedule);
  std::vector<int> values(which.size());
  std::ranges::transform(which, values.begin(), [&](size_t i) { return *knobs[i].value; });
  return values;
}

compiler::Schedule with_values(compiler::Schedule schedule, const std::vector<size_t>& which,
                               const std::vector<int>& values) {
  const std::vector<compiler::Knob> knobs = compiler::knobs_of(schedule);
  for (size_t i = 0; i < which.size(); ++i) *knobs[which[i]].value = values[i];
  return schedule;
}

}  // namespace

Search::Search(const compiler::KernelId& kernel, const Schedule& start, compiler::Machine machine,
               const Scope& scope)
    : kernel_(kernel),
      machine_(std::move(machine)),
      best_(start),
      tried_{compiler::text_of(start)} {
  std::vector<compiler::Knob> knobs = compiler::knobs_of(best_);
  for (size_t i = 0; i < knobs.size(); ++i) {
    if (std::ranges::count(scope.held, knobs[i].name) > 0) knobs[i].choices = {*knobs[i].value};
    if (i == 0 || !knobs[i - 1].with_next) axes_.push_back({{}, {{}}});
    Axis& axis = axes_.back();
    axis.knobs.push_back(i);
    for (std::vector<int> setting : std::exchange(axis.settings, {})) {
      setting.emplace_back();
      for (const int choice : knobs[i].choices) {
        setting.back() = choice;
        axis.settings.push_back(setting);
      }
    }
  }
  max_radius_ = scope.exhaustive ? axes_.size() : 2;
}

void Search::enqueue(const Schedule& from, size_t first_axis, size_t changes) {
  // If the start is not promising, no single change may make it so. Each change is then judged by
  // whether it would be promising in the default schedule.
  const bool mending = radius_ == 1 && !compiler::is_promising(kernel_, from, machine_);
  for (size_t a = first_axis; a < axes_.size(); ++a) {
    const Axis& axis = axes_[a];
    const std::vector<int> current = values_of(from, axis.knobs);
    for (const std::vector<int>& setting : axis.settings) {
      if (setting == current) continue;
      const Schedule changed = with_values(from, axis.knobs, setting);
      const Schedule judged =
          mending ? with_values(compiler::default_schedule(kernel_), axis.knobs, setting) : changed;
      if (changes > 1) {
        enqueue(changed, a + 1, changes - 1);
      } else if (compiler::is_promising(kernel_, judged, machine_) &&
                 !compiler::fault_of(kernel_, changed)) {
        queue_.push_back(changed);
      }
    }
  }
}

std::optional<Search::Schedule> Search::next() {
  for (;;) {
    while (!queue_.empty() && has_tried(queue_.front())) queue_.pop_front();
    if (!queue_.empty()) return queue_.front();
    if (radius_ == max_radius_) return std::nullopt;
    enqueue(best_, 0, ++radius_);
    // Shuffling lets a short budget try some changes of every axis.
    std::ranges::shuffle(queue_, std::minstd_rand(tried_.size()));
  }
}

void Search::record(const Schedule& schedule, bool won) {
  tried_.insert(compiler::text_of(schedule));
  if (!won) return;
  best_ = schedule;
  queue_.clear();
  radius_ = 0;
}

}  // namespace attnc::tools
