#include "runtime/cpu/cache/page_pool.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <numeric>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/range.h"

namespace attnc::runtime {

// Pages are taken from the back, so a fresh pool hands them out in the order of their addresses.
PagePool::PagePool(int64_t pages, int64_t page_size, int64_t window)
    : page_size_(page_size), window_(window), holder_counts_(pages), free_(pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

// All pools share one count, so a name from another cache is refused too.
attnc_sequence PagePool::add(Holder holder) {
  static std::atomic<attnc_sequence> last_name = 0;
  return holders_.emplace(++last_name, std::move(holder)).first->first;
}

const PagePool::Holder& PagePool::find(attnc_sequence name) const {
  const auto found = holders_.find(name);
  require(found != holders_.end(),
          "this cache has no sequence {}; it was released, or is another cache's", name);
  return found->second;
}

PagePool::Holder& PagePool::find(attnc_sequence name) {
  return const_cast<Holder&>(std::as_const(*this).find(name));
}

attnc_sequence PagePool::fork(attnc_sequence parent) {
  const Holder& holder = find(parent);
  const attnc_sequence name = add(holder);
  for (const int32_t page : holder.pages) ++holder_counts_[page];
  return name;
}

void PagePool::truncate(attnc_sequence name, int64_t length) {
  Holder& holder = find(name);
  require(length >= 0 && length <= holder.length,
          "sequence {} has {} tokens, so it cannot be cut to {}", name, holder.length, length);
  if (length > 0 && unseen_pages(length) < holder.freed) {
    throw_invalid(
        "sequence {} cannot be cut to {} tokens, because the window has freed its first {}; the "
        "least is {}, or 0",
        name, length, holder.freed * page_size_, (holder.freed * page_size_) + window_);
  }
  holder.length = std::max(length, holder.freed * page_size_);
  trim(holder);
  if (length == 0) holder = {};
}

void PagePool::release(attnc_sequence name) {
  truncate(name, 0);
  holders_.erase(name);
}

void PagePool::trim(Holder& holder) {
  for (; holder.end() > pages_for(holder.length); holder.pages.pop_back())
    drop(holder.pages.back());
}

std::span<const int32_t> PagePool::leaving(const Growth& growth) const {
  const auto& [holder, length] = growth;
  const int64_t count = length > holder->length ? unseen_pages(holder->length) - holder->freed : 0;
  return std::span(holder->pages).first(count);
}

void PagePool::drop_unseen(std::span<const Growth> growths) {
  for (const auto& [holder, length] : growths) {
    const std::span unseen = leaving({holder, length});
    for (const int32_t page : unseen) drop(page);
    holder->freed += std::ssize(unseen);
    holder->pages.erase(holder->pages.begin(), holder->pages.begin() + std::ssize(unseen));
  }
}

void PagePool::commit(std::span<const Growth> growths) {
  drop_unseen(growths);
  for (const auto& [holder, shared] : replaced_) drop(shared);
  for (const auto& [holder, length] : growths) holder->length = length;
}

void PagePool::abandon(std::span<const Growth> growths) {
  for (const Growth& growth : growths) trim(*growth.holder);
  for (const auto& [holder, shared] : replaced_) drop(std::exchange(holder->pages.back(), shared));
}

// This rehearses `grow` on the counts, and then puts them back.
void PagePool::check_room(std::span<const Growth> growths) {
  size_t most_dropped = 0;
  int64_t most_taken = 0;
  for (const auto& [holder, length] : growths) {
    most_dropped += leaving({holder, length}).size() + 1;
    most_taken += pages_for(length) - holder->end();
    if (length > holder->length && must_copy(*holder)) ++most_taken;
  }
  can_abandon_ = most_taken <= free_pages();
  replaced_.clear();
  replaced_.reserve(growths.size());
  dropped_.clear();
  dropped_.reserve(most_dropped);

  int64_t available = free_pages();
  int64_t needed = 0;
  const auto rehearse_drop = [&](int32_t page) {
    if (--holder_counts_[dropped_.emplace_back(page)] == 0) ++available;
  };
  for (const Growth& growth : growths) std::ranges::for_each(leaving(growth), rehearse_drop);
  for (const auto& [holder, length] : growths) {
    if (length > holder->length && must_copy(*holder)) {
      rehearse_drop(holder->pages.back());
      ++needed;
    }
    needed += pages_for(length) - holder->end();
  }
  for (const int32_t page : dropped_) ++holder_counts_[page];
  require(needed <= available,
          "the cache is full: the tokens need {} more pages, but {} of {} are free; release or "
          "truncate a sequence",
          needed, available, holder_counts_.size());
  for (const auto& [holder, length] : growths)
    holder->pages.reserve(std::bit_ceil<uint64_t>(pages_for(length) - holder->freed));
}

int64_t PagePool::pages_for(int64_t tokens) const { return ceil_div(tokens, page_size_); }

int64_t PagePool::unseen_pages(int64_t position) const {
  return window_ < 0 ? 0 : std::max<int64_t>(position - window_, 0) / page_size_;
}

bool PagePool::must_copy(const Holder& holder) const {
  return holder.length % page_size_ != 0 && holder_counts_[holder.pages.back()] > 1;
}

int32_t PagePool::take() {
  const int32_t page = free_.back();
  free_.pop_back();
  holder_counts_[page] = 1;
  return page;
}

void PagePool::drop(int32_t page) {
  if (--holder_counts_[page] == 0) free_.push_back(page);
}

}  // namespace attnc::runtime
