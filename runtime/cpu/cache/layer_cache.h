// The keys and values that a layer has seen, with a stretch of memory for each sequence.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runtime/cpu/cache/growing_cache.h"

namespace attnc::runtime {

/// Under a window, a full sequence *slides*: it drops the tokens that no query will see again, and
/// moves the rest to its front. Attention thus reads one unbroken run, as it does without a window.
class Cache final : public GrowingCache {
 public:
  /// `heads` names the key heads, in order. A query sees `window` keys before its own, or all of
  /// them if that is negative.
  Cache(const Backend& backend, const CacheStorage::Sizes& sizes, std::vector<int32_t> heads,
        int64_t window);

  const abi::TargetKernels* kernels() const { return backend_.kernels; }
  int64_t batch() const { return storage_.sizes().slots; }
  const std::vector<int32_t>& heads() const { return heads_; }
  int64_t window() const { return window_; }

  int32_t length(int64_t sequence) const;
  void truncate(int64_t sequence, int64_t to);
  void reorder(std::span<const int32_t> sources);
  Cache select(std::span<const int32_t> sources, int64_t new_capacity) const;
  void read(const attnc_tensor& k, const attnc_tensor& v) const;

  const CacheStorage& storage() const override { return overflow_ ? *overflow_ : storage_; }
  int64_t capacity() const override { return storage_.sizes().rows; }
  void reserve(const NewTokens& tokens) override;
  void attach(attnc_attention_args& args, Range heads) override;
  bool has_slid() const override;
  bool can_abandon() const override { return can_abandon_; }
  int64_t first_new(int64_t b) const override { return kept_[b].end; }
  Place place_of(int64_t b, int64_t position) const override {
    return {b, position - kept_[b].begin};
  }
  std::optional<bool>& has_long_keys(int64_t b) override { return has_long_keys_[b]; }
  std::span<const float> centres(int64_t b) const override { return centres_[b]; }

  size_t saved_size() const;
  void save(std::span<std::byte> bytes) const;
  static Cache load(const Backend& backend, std::span<const std::byte> bytes);

 private:
  struct SavedHeader;
  struct SavedExtension;

  std::vector<float>& centres_of(int64_t b) override { return centres_[b]; }
  void claim() override;
  void abandon() override { overflow_.reset(); }
  void commit() override;

  SavedHeader saved_header() const;
  /// An empty sequence may still have those of its former tokens.
  bool has_centres(int64_t b) const { return held_[b].end > 0 && !centres_[b].empty(); }
  void load_centres(std::span<const std::byte>& bytes);
  /// Calls `visit(bytes)` on the rows in use of each tensor, sequence and head, in saved order.
  template <class Visit>
  void for_each_run(Visit visit) const;

  Backend backend_;
  std::vector<int32_t> heads_;
  int64_t window_;
  CacheStorage storage_;
  std::vector<Range> held_;  // The positions of each sequence's tokens in `storage_`.
  std::vector<std::optional<bool>> has_long_keys_;
  std::vector<std::vector<float>> centres_;

  // These describe an append. `kept_` is the part of `held_` that stays.
  std::vector<Range> kept_;
  bool can_abandon_ = true;
  std::vector<int32_t> reserved_;         // How many tokens there are, with the new ones.
  std::optional<CacheStorage> overflow_;  // For new tokens that do not fit beside their window.
};

}  // namespace attnc::runtime
