// Choosing CPU kernels from a library's table.
#pragma once

#include <attnc/attnc.h>

#include <algorithm>
#include <bit>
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

/// A wider stripe is read faster, until a block of it no longer fits in L2.
inline constexpr int64_t kMaxStripeBytes = 1280 << 10;

/// `threads` is as a caller gave it, so 0 is the default.
int64_t checked_threads(int64_t threads);

/// What attnc_options comes to on this machine.
struct Backend {
  explicit Backend(const attnc_options* options);

  // Short heads would feel a division, and the lanes are a power of two.
  int64_t padded(int64_t width) const { return (width + kernels->lanes - 1) & -kernels->lanes; }
  int64_t vectors_in(int64_t width) const {
    return padded(width) >> std::countr_zero<uint32_t>(kernels->lanes);
  }

  /// What the caller permits, or else the default for operands that are or are not all bf16. That
  /// is never an integer kind, even in place of a bf16 that this target lacks.
  Arithmetic permitted(bool all_bf16) const;

  const attnc_library* library;
  const abi::TargetKernels* kernels;
  Executor executor;
  std::optional<Arithmetic> arithmetic;
};

/// How the products read keys and values, and what their lanes hold.
enum class Schedule : uint8_t {
  kStaged,  ///< Prefill and the backward pass: copies, with the keys in the lanes.
  kDecode,  ///< Through row tables, in any type.
  kShort,   ///< As rows of f32, with the queries in the lanes.
};

/// The products for one signature.
struct Selection {
  Selection(const Backend& backend, const Signature& signature);

  /// The same, with the fastest kernels that are at least as exact as `arithmetic`.
  Selection in(Arithmetic arithmetic) const;
  /// The same for the backward pass. Fails if the library has none.
  Selection for_backward() const;

  /// The products for `rows` query rows that share a key head, if the sequence is long.
  const abi::Products& for_rows(int64_t rows) const {
    return rows <= abi::kFewRows ? *decode : *prefill;
  }
  /// Likewise for a sequence of any length.
  const abi::Products& for_shape(int64_t rows, int64_t keys) const;
  const abi::Products& for_sequence(const Problem& problem, const Sequence& s) const {
    const int64_t rows = problem.rows_together(s.q_length);
    return problem.has_indices() ? for_rows(rows) : for_shape(rows, s.kv_length);
  }
  const abi::Products& for_extents(const Extents& e) const {
    return e.index_count > 0 ? for_rows(e.group()) : for_shape(e.q_length * e.group(), e.kv_length);
  }
  /// How a sequence's walk with these products is cut.
  abi::Blocking blocking_of(const abi::Products& products, const Problem& problem,
                            const Sequence& s) const;
  /// The largest value among the schedules that may run, which scratch must have room for.
  int64_t largest(int32_t abi::Blocking::* field) const {
    if (backward) return backward->blocking.*field;
    return std::max({prefill->blocking.*field, decode->blocking.*field,
                     backend.kernels->short_products.blocking.*field});
  }
  /// How many floats hold a tile of scores in any of them.
  int64_t tile_size() const {
    const int64_t short_block = backend.kernels->short_products.blocking.key_block;
    return std::max(largest(&abi::Blocking::tile_rows) * abi::kScoreStride,
                    short_block * abi::kShortStride);
  }
  Schedule schedule_of(const abi::Products& products) const {
    if (&products == decode) return Schedule::kDecode;
    return &products == &backend.kernels->short_products ? Schedule::kShort : Schedule::kStaged;
  }
  /// Names the arithmetic that `chosen` computes in.
  std::string describe(const abi::Products& chosen) const;

  Backend backend;
  Signature signature;
  const abi::HeadKernels* head;
  Arithmetic permitted = Arithmetic::f32;
  const abi::Products* prefill = nullptr;
  const abi::Products* decode = nullptr;
  const abi::Products* decode_values = nullptr;  ///< These have the weighted sum for `decode`.
  const abi::Backward* backward = nullptr;       ///< Null unless this is for the backward pass.

 private:
  void choose(Arithmetic arithmetic);
  const abi::Products& decode_on(attnc_dtype cache_type) const;
};

/// Checks all of a call that needs no plan, and returns its kernels.
Selection checked_selection(const Backend& backend, const Problem& problem);

}  // namespace attnc::runtime
