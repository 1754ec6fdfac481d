// Copies rows of floats into a cache's type, and back.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <span>

#include "runtime/base/arena.h"
#include "runtime/base/tensor.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

/// Rows of a cache's type, with the scales that i8 has.
struct CacheRows {
  attnc_tensor rows{}, scales{};
};

/// Where a token's rows are in a tensor: one for each head.
struct Place {
  int64_t batch, row;
};

/// One thread's scratch for rows of up to `widest` components.
class Converter {
 public:
  Converter(Arena& arena, const Backend& backend, int64_t widest)
      : backend_(backend), tile_(arena.take<float>(kRows, backend.padded(widest))) {}

  /// Copies one token, less any `centres`, which have a row for each head.
  void copy(const CacheRows& from, Place source, const CacheRows& to, Place target,
            std::span<const float> centres = {}) const;

  /// Returns a row of the first batch entry in f32. It is valid until the next call.
  std::span<const float> widen(const attnc_tensor& from, int64_t head, int64_t row) const;

 private:
  static constexpr int64_t kRows = 8;

  void widen(const attnc_tensor& from, std::span<const void* const> rows,
             const float* scales) const;

  const Backend& backend_;
  float* tile_;
};

/// A Converter for each thread that `elements` are worth. Only making the team allocates.
class ConverterTeam {
 public:
  ConverterTeam(const Backend& backend, int64_t widest, double elements)
      : backend_(backend),
        widest_(widest),
        executor_(backend.executor.for_work(8 * elements)),
        each_(size_of<Converter>(backend, widest)),
        scratch_(allocate(executor_.threads * each_)) {}

  /// Calls `copy(converter, task)` for each task.
  template <class Copy>
  void share(int64_t tasks, Copy copy) const {
    executor_.share(tasks, [&](int64_t thread, Executor::Queue& queue) {
      Arena arena(scratch_.get() + (thread * each_));
      const Converter converter(arena, backend_, widest_);
      queue.drain([&](int64_t task) { copy(converter, task); });
    });
  }

 private:
  const Backend& backend_;
  int64_t widest_;
  Executor executor_;
  size_t each_;
  Buffer scratch_;
};

/// Checks and runs attnc_quantize.
void quantize(const Backend& backend, const attnc_quantize_args& args);

}  // namespace attnc::runtime
