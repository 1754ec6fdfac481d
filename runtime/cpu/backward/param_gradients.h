// The gradients of a spec's params.
//
// Any pair of any head may add to any element, so a relay would leave one thread working. Instead
// each item sums its own terms, in an order that is fixed, and the items' sums meet in
// UnorderedSums.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <span>

#include "runtime/base/arena.h"
#include "runtime/call/problem.h"
#include "runtime/cpu/backward/unordered_sum.h"

namespace attnc::runtime {

/// The sums of a whole call. The elements of the wanted params are numbered one after another.
class ParamGradients {
 public:
  static constexpr int64_t kUnwanted = -1;

  struct Term {
    int64_t element;
    double value;
  };

  /// Checks the list of what is wanted.
  ParamGradients(Arena& arena, const attnc_library& library, const Problem& problem,
                 const attnc_gradient_args& gradients);

  bool is_wanted() const { return !wanted_.empty(); }
  int64_t first_element(int32_t param) const { return first_.at(param); }

  void clear();
  /// Any thread may call this.
  void add(std::span<const Term> terms);
  void write() const;

 private:
  std::span<const attnc_param_gradient> wanted_;
  std::array<int64_t, abi::kMaxParams> first_{};       // by param
  std::array<int64_t, abi::kMaxParams + 1> bounds_{};  // by entry of wanted_
  UnorderedSum* sums_;
  std::mutex mutex_;
};

/// One item's sums, in a direct-mapped cache. The gradients take what leaves it.
class ParamCache {
 public:
  /// Without `gradients`, it can only be measured.
  ParamCache(Arena& arena, bool needed, ParamGradients* gradients);

  /// Adds each term to the element at `first` plus its offset.
  void add(int64_t first, const int32_t* offsets, std::span<const float> terms);
  void flush();

 private:
  static constexpr int64_t kSlots = 4096;

  void add(int64_t element, double value);
  void evict(ParamGradients::Term& slot);
  void hand_over();

  ParamGradients* gradients_;
  ParamGradients::Term *slots_, *evicted_;
  int32_t* used_;  // the slots that hold a sum
  int64_t used_count_ = 0, evicted_count_ = 0;
};

}  // namespace attnc::runtime
