// Choosing CPU kernels from a library's table.
#pragma once

#include <attnc/attnc.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "runtime/abi/kernel_abi.h"
#include "runtime/base/range.h"
#include "runtime/call/arithmetic.h"
#include "runtime/call/library.h"
#include "runtime/call/problem.h"
#include "runtime/threads/executor.h"

namespace attnc::runtime {

template <class Args>
void call(abi::Kernel<Args> kernel, const Args& args) {
  kernel(&args);
}

/// `threads` is as a caller gave it, so 0 is the default.
int64_t checked_threads(int64_t threads);

/// What attnc_options comes to on this machine.
struct Backend {
  explicit Backend(const attnc_options* options);

  int64_t padded(int64_t width) const { return round_up(width, kernels->lanes); }

  /// What the caller permits, or else the default for operands that are or are not all bf16. That
  /// is never an integer kind, even in place of a bf16 that this target lacks.
  Arithmetic permitted(bool all_bf16) const;

  const attnc_library* library;
  const abi::TargetKernels* kernels;
  Executor executor;
  std::optional<Arithmetic> arithmetic;
};

/// The products for one signature.
struct Selection {
  Selection(const Backend& backend, const Signature& signature);

  /// The same, with the fastest kernels that are at least as exact as `arithmetic`.
  Selection in(Arithmetic arithmetic) const;
  /// The same for the backward pass. Fails if the library has none.
  Selection for_backward() const;

  /// The schedule for `rows` query rows that share a key head.
  const abi::Products& for_rows(int64_t rows) const {
    return rows <= abi::kFewRows ? *few_rows : *prefill;
  }
  /// The largest value among the schedules that may run, which scratch must have room for.
  int64_t largest(int32_t abi::Blocking::* field) const {
    if (backward) return backward->blocking.*field;
    return std::max(prefill->blocking.*field, few_rows->blocking.*field);
  }
  bool is_decode(const abi::Products& products) const { return &products == decode; }
  /// Names the arithmetic of sequences with `rows` query rows for a key head.
  std::string describe(int64_t rows) const;

  Backend backend;
  Signature signature;
  const abi::HeadKernels* head;
  Arithmetic permitted = Arithmetic::f32;
  const abi::Products* prefill = nullptr;
  const abi::Products* few_rows = nullptr;  ///< The decode schedule, or else prefill in f32.
  const abi::Products* decode = nullptr;    ///< Null if no kernel reads this cache in place.
  const abi::Backward* backward = nullptr;  ///< Null unless this is for the backward pass.

 private:
  void choose(Arithmetic arithmetic);
};

/// Checks all of a call that needs no plan, and returns its kernels.
Selection checked_selection(const Backend& backend, const Problem& problem);

}  // namespace attnc::runtime
