// Keys and values in a pool of pages, which sequences take, share and give back.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/cpu/cache/growing_cache.h"
#include "runtime/cpu/cache/page_pool.h"

namespace attnc::runtime {

class PagedCache final : public GrowingCache {
 public:
  PagedCache(const Backend& backend, const attnc_paged_cache_config& config);

  bool has_window() const { return config_.has_window != 0; }
  PagePool& pool() { return pool_; }
  const PagePool& pool() const { return pool_; }

  void append(attnc_sequence sequence, const attnc_tensor& k, const attnc_tensor& v);
  void attention(const Backend& backend, std::span<const attnc_sequence> sequences,
                 attnc_attention_args args);

  /// Makes these sequences the batch of the calls below.
  void select(std::span<const attnc_sequence> sequences);

  const CacheStorage& storage() const override { return storage_; }
  int64_t capacity() const override { return round_down(kMaxExtent, config_.page_size); }
  void reserve(const NewTokens& tokens) override;
  void attach(attnc_attention_args& args, Range heads) override;
  const int32_t* first_pages() const override { return first_pages_.data(); }
  bool can_abandon() const override { return pool_.can_abandon(); }
  int64_t first_new(int64_t b) const override { return batch_[b].holder->length; }
  Place place_of(int64_t b, int64_t position) const override;
  std::optional<bool>& has_long_keys(int64_t b) override { return batch_[b].holder->has_long_keys; }
  std::span<const float> centres(int64_t b) const override { return batch_[b].holder->centres; }

 private:
  std::vector<float>& centres_of(int64_t b) override { return batch_[b].holder->centres; }
  void claim() override;
  void abandon() override { pool_.abandon(batch_); }
  void commit() override { pool_.commit(batch_); }

  /// Writes the batch's page table and lengths.
  void tabulate();
  void check_keys_are_there(const Problem& problem) const;

  Backend backend_;
  attnc_paged_cache_config config_;
  CacheStorage storage_;
  PagePool pool_;

  std::vector<PagePool::Growth> batch_;
  std::vector<const PagePool::Holder*> sorted_;  // Scratch, to find a sequence listed twice.
  std::vector<int32_t> table_, first_pages_, lengths_;
  int64_t table_width_ = 0;
  Buffer workspace_;
  size_t workspace_size_ = 0;
};

}  // namespace attnc::runtime
