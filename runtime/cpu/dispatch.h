// Choosing CPU kernels from a library's table.
#pragma once

#include <attnc/attnc.h>

#include <algorithm>
#include <cstdint>
#include <string>

#include "runtime/abi/kernel_abi.h"
#include "runtime/base/range.h"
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

  const attnc_library* library;
  const abi::TargetKernels* kernels;
  Executor executor;
};

/// The products for one signature.
struct Selection {
  Selection(const Backend& backend, const Signature& signature);

  /// The schedule for `rows` query rows that share a key head.
  const abi::Products& for_rows(int64_t rows) const {
    return decode && rows <= decode->blocking.item_rows ? *decode : head->prefill;
  }
  /// The same for the backward pass. Fails if the library has none.
  Selection for_backward() const;

  /// The largest value among the schedules that may run, which scratch must have room for.
  int64_t largest(int32_t abi::Blocking::*field) const {
    if (backward) return backward->blocking.*field;
    return std::max(head->prefill.blocking.*field, decode ? decode->blocking.*field : 0);
  }
  bool is_decode(const abi::Products& products) const { return &products == decode; }
  std::string describe() const;

  Backend backend;
  Signature signature;
  const abi::HeadKernels* head;
  const abi::Products* decode;              ///< Null with the general kernels.
  const abi::Backward* backward = nullptr;  ///< Null unless this is for the backward pass.
};

/// Checks all of a call that needs no plan, and returns its kernels.
Selection checked_selection(const Backend& backend, const Problem& problem);

}  // namespace attnc::runtime
