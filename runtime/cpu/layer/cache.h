// The keys and values that a layer has seen.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/cpu/cache/growing_cache.h"

namespace attnc::runtime {

class Cache final : public GrowingCache {
 public:
  /// `heads` names the key heads, in order.
  Cache(const Backend& backend, attnc_dtype type, int64_t batch, const std::vector<int32_t>& heads,
        int64_t capacity, int64_t dim);

  const abi::TargetKernels* kernels() const { return kernels_; }
  int64_t batch() const { return storage_.sizes().slots; }
  int64_t kv_heads() const { return storage_.sizes().heads; }
  const std::vector<int32_t>& heads() const { return heads_; }

  int32_t length(int64_t sequence) const;
  void truncate(int64_t sequence, int64_t to);

  const CacheStorage& storage() const override { return storage_; }
  int64_t capacity() const override { return storage_.sizes().rows; }
  void reserve(const NewTokens& tokens) override;
  void attach(attnc_attention_args& args, Range heads) override;
  int64_t first_new(int64_t b) const override { return lengths_[b]; }
  Place place_of(int64_t b, int64_t position) const override { return {b, position}; }

  /// The saved form has a header, the key heads, the lengths, and then the rows in use.
  size_t saved_size() const;
  void save(std::span<std::byte> bytes) const;
  static Cache load(const Backend& backend, std::span<const std::byte> bytes);

 private:
  void commit() override { lengths_ = reserved_; }

  /// Calls `visit(bytes)` on the rows in use of each tensor, sequence and head, in saved order.
  template <class Visit>
  void for_each_run(Visit visit) const;

  const abi::TargetKernels* kernels_;
  std::vector<int32_t> heads_;
  CacheStorage storage_;
  std::vector<int32_t> lengths_, reserved_;
};

}  // namespace attnc::runtime
