// Which pages each sequence holds. This knows nothing of what is in them.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

namespace attnc::runtime {

class PagePool {
 public:
  struct Holder {
    /// How many pages it has had.
    int64_t end() const { return freed + std::ssize(pages); }

    std::vector<int32_t> pages;  ///< Without the freed ones.
    int64_t length = 0;
    int64_t freed = 0;  ///< How many of the first pages the window has taken.
    std::optional<bool> has_long_keys;
    std::vector<float> centres;
  };

  /// A sequence, and the length that it is about to have.
  struct Growth {
    Holder* holder;
    int64_t length;
  };

  /// A query sees `window` keys before its own, or all of them if that is negative.
  PagePool(int64_t pages, int64_t page_size, int64_t window);

  int64_t free_pages() const { return std::ssize(free_); }

  attnc_sequence create() { return add({}); }
  attnc_sequence fork(attnc_sequence parent);
  void truncate(attnc_sequence name, int64_t length);
  void release(attnc_sequence name);

  /// These fail on a name that is not, or no longer, one of this pool's.
  Holder& find(attnc_sequence name);
  const Holder& find(attnc_sequence name) const;

  /// Fails unless all of `growths` fit together. It allocates what `grow` needs.
  void check_room(std::span<const Growth> growths);

  /// Gives the holders pages of their own to write to, and leaves their lengths as they are. Calls
  /// `copy(from, to, tokens)` for each shared page that it replaces.
  template <class Copy>
  void grow(std::span<const Growth> growths, Copy copy);

  /// Whether the growths that were last checked fit without any page that they give up. If so, they
  /// keep those until `commit`.
  bool can_abandon() const { return can_abandon_; }
  /// One of these two follows `grow`.
  void commit(std::span<const Growth> growths);
  void abandon(std::span<const Growth> growths);

 private:
  /// Gives up the pages past a holder's length.
  void trim(Holder& holder);
  /// The pages that a growth's window leaves behind.
  std::span<const int32_t> leaving(const Growth& growth) const;
  void drop_unseen(std::span<const Growth> growths);
  attnc_sequence add(Holder holder);
  int64_t pages_for(int64_t tokens) const;
  /// How many pages lie wholly before the window of a query at `position`.
  int64_t unseen_pages(int64_t position) const;
  bool must_copy(const Holder& holder) const;
  int32_t take();
  void drop(int32_t page);

  int64_t page_size_, window_;
  std::vector<int64_t> holder_counts_;
  std::vector<int32_t> free_;
  std::vector<int32_t> dropped_;                       // Scratch of `check_room`.
  std::vector<std::pair<Holder*, int32_t>> replaced_;  // Shared pages that `commit` will drop.
  bool can_abandon_ = true;
  std::unordered_map<attnc_sequence, Holder> holders_;
};

template <class Copy>
void PagePool::grow(std::span<const Growth> growths, Copy copy) {
  if (!can_abandon_) drop_unseen(growths);
  for (const auto& [holder, length] : growths) {
    if (length > holder->length && must_copy(*holder)) {
      const int32_t shared = holder->pages.back();
      holder->pages.back() = take();
      copy(shared, holder->pages.back(), holder->length % page_size_);
      if (can_abandon_) {
        replaced_.emplace_back(holder, shared);
      } else {
        drop(shared);
      }
    }
    while (holder->end() < pages_for(length)) holder->pages.push_back(take());
  }
}

}  // namespace attnc::runtime
