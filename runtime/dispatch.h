// Choosing kernels from a library's table.
#pragma once

#include <attnc/attnc.h>

#include <algorithm>
#include <cstdint>
#include <string>

#include "runtime/kernel_abi.h"
#include "runtime/range.h"
#include "runtime/workers.h"

namespace attnc::runtime {

inline constexpr int64_t kMaxHeadDim = 576;

template <class Args>
void call(abi::Kernel<Args> kernel, const Args& args) {
  kernel(&args);
}

/// `threads` is as a caller gave it, so 0 is the default.
Workers checked_workers(int64_t threads, const attnc_executor& executor);

/// What attnc_options comes to on this machine.
struct Backend {
  explicit Backend(const attnc_options* options);

  /// Fails unless the library was generated for queries, or weights, of this type.
  void require_type(attnc_dtype type) const;
  int64_t padded(int64_t width) const { return round_up(width, kernels->lanes); }

  const attnc_library* library;
  const abi::TargetKernels* kernels;
  Workers workers;
};

/// What a plan's kernels are specialised by. Weights need no values, and have a value_dim of 0.
struct Signature {
  attnc_dtype query_type, cache_type;
  int64_t dim, value_dim;

  bool operator==(const Signature&) const = default;
};

/// The products for one signature.
struct Selection {
  Selection(const Backend& backend, const Signature& signature);

  /// The schedule for `rows` query rows that share a key head.
  const abi::Products& for_rows(int64_t rows) const {
    return decode && rows <= decode->blocking.item_rows ? *decode : head->prefill;
  }
  /// The larger of the two schedules' values, which scratch must have room for.
  int64_t largest(int32_t abi::Blocking::* field) const {
    return std::max(head->prefill.blocking.*field, decode ? decode->blocking.*field : 0);
  }
  bool is_decode(const abi::Products& products) const { return &products == decode; }
  std::string describe() const;

  Backend backend;
  Signature signature;
  const abi::HeadKernels* head;
  const abi::Products* decode;  ///< Null with the general kernels.
};

const attnc_library& stock_library();

/// A library's contents, a line for each fact.
std::string describe(const attnc_library& library);

}  // namespace attnc::runtime
