// The keys and values that a layer has seen.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/base/arena.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

class Cache {
 public:
  /// `selection` is of attention with this cache's type. `heads` names its key heads, in order.
  Cache(const Selection& selection, int64_t batch, const std::vector<int32_t>& heads,
        int64_t capacity);

  const Selection& selection() const { return selection_; }
  int64_t batch() const { return k_.shape[0]; }
  int64_t kv_heads() const { return k_.shape[1]; }
  const std::vector<int32_t>& heads() const { return heads_; }
  int64_t capacity() const { return k_.shape[2]; }

  int32_t length(int64_t sequence) const;
  void truncate(int64_t sequence, int64_t to);

  /// Prepares to add `tokens` to a sequence, and fails if they do not fit. They count from
  /// commit().
  void reserve(int64_t sequence, int64_t tokens);
  void commit() { lengths_ = reserved_; }

  /// Makes `args` read some heads of this cache, reserved tokens included.
  void attach(attnc_attention_args& args, Range heads) const;

  struct Scratch {
    Scratch(Arena& arena, const Backend& backend, int64_t kv_heads, int64_t dim);

    const void** rows;
    float *tile, *divisors;
  };

  /// Stores one token's keys, and the values that follow them, converted to the cache's type.
  void store(const Scratch& scratch, const float* keys, int64_t sequence, int64_t position) const;

  /// The saved form has a header, the key heads, the lengths, and then the rows in use.
  size_t saved_size() const;
  void save(std::span<std::byte> bytes) const;
  static Cache load(const Backend& backend, std::span<const std::byte> bytes);

 private:
  void carve(Arena& arena);

  /// Calls `visit(bytes)` on the rows in use of each tensor, sequence and head, in saved order.
  template <class Visit>
  void for_each_run(Visit visit) const;

  Selection selection_;
  std::vector<int32_t> heads_;
  attnc_tensor k_, v_, k_scales_{}, v_scales_{};
  Buffer storage_;
  std::vector<int32_t> lengths_, reserved_;
};

}  // namespace attnc::runtime
