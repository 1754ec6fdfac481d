#include "runtime/cpu/backward/param_gradients.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>

#include "runtime/call/results.h"

namespace attnc::runtime {
namespace {

constexpr ParamGradients::Term kEmpty = {-1, 0};

}  // namespace

ParamGradients::ParamGradients(Arena& arena, const attnc_library& library, const Problem& problem,
                               const attnc_gradient_args& gradients) {
  const WantedParams checked(library, problem, gradients);
  wanted_ = checked.list;
  first_.fill(kUnwanted);
  for (size_t n = 0; n < wanted_.size(); ++n) {
    first_.at(checked.indices.at(n)) = bounds_.at(n);
    bounds_.at(n + 1) = bounds_.at(n) + checked.elements.at(n);
  }
  sums_ = wanted_.empty() ? nullptr : arena.take<UnorderedSum>(bounds_.at(wanted_.size()));
}

void ParamGradients::clear() {
  check_data(wanted_);
  std::uninitialized_default_construct_n(sums_, bounds_.at(wanted_.size()));
}

void ParamGradients::add(std::span<const Term> terms) {
  const std::scoped_lock lock(mutex_);
  for (const auto [element, value] : terms) sums_[element].add(value);
}

void ParamGradients::write() const {
  for (size_t n = 0; n < wanted_.size(); ++n) {
    std::ranges::transform(sums_ + bounds_.at(n), sums_ + bounds_.at(n + 1), wanted_[n].data,
                           &UnorderedSum::value);
  }
}

ParamCache::ParamCache(Arena& arena, bool needed, ParamGradients* gradients)
    : gradients_(gradients),
      slots_(arena.take<ParamGradients::Term>(needed ? kSlots : 0)),
      evicted_(arena.take<ParamGradients::Term>(needed ? kSlots : 0)),
      used_(arena.take<int32_t>(needed ? kSlots : 0)) {
  if (needed && gradients && gradients->is_wanted()) std::fill_n(slots_, kSlots, kEmpty);
}

// Most rows are long runs of one element, such as a head's slope or a bucket of far keys. Those are
// summed a vector at a time, in registers.
void ParamCache::add(int64_t first, const int32_t* offsets, std::span<const float> terms) {
  constexpr size_t kLanes = 8;
  for (size_t j = 0; j < terms.size();) {
    const int32_t offset = offsets[j];
    const auto continues = [&] {
      if (j + kLanes > terms.size()) return false;
      int32_t differences = 0;
      for (size_t n = 0; n < kLanes; ++n) differences |= offsets[j + n] ^ offset;
      return differences == 0;
    };
    if (!continues()) {
      for (const size_t end = std::min(j + kLanes, terms.size()); j < end; ++j)
        add(first + offsets[j], terms[j]);
      continue;
    }
    std::array<float, kLanes> sums{};
    for (; continues(); j += kLanes) {
      for (size_t n = 0; n < kLanes; ++n) sums[n] += terms[j + n];
    }
    add(first + offset, std::accumulate(sums.begin(), sums.end(), 0.0));
  }
}

inline void ParamCache::add(int64_t element, double value) {
  const int64_t place = element & (kSlots - 1);
  ParamGradients::Term& slot = slots_[place];
  if (slot.element != element) [[unlikely]] {
    if (value == 0) return;
    if (slot.element == kEmpty.element) {
      used_[used_count_++] = i32(place);
    } else {
      evict(slot);
    }
    slot.element = element;
  }
  slot.value += value;
}

void ParamCache::evict(ParamGradients::Term& slot) {
  evicted_[evicted_count_++] = std::exchange(slot, kEmpty);
  if (evicted_count_ == kSlots) hand_over();
}

void ParamCache::hand_over() {
  gradients_->add({evicted_, static_cast<size_t>(std::exchange(evicted_count_, 0))});
}

void ParamCache::flush() {
  for (const int32_t place : std::span(used_, std::exchange(used_count_, 0))) evict(slots_[place]);
  if (evicted_count_ > 0) hand_over();
}

}  // namespace attnc::runtime
