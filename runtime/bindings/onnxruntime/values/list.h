// Short lists. A run makes hundreds, and the heap would take longer than a short attention does.
#pragma once

#include <cstddef>
#include <vector>

namespace attnc::ort {

/// Small blocks come from those that this thread has released. Any thread may release a block.
void* take_block(size_t bytes);
void release_block(void* block, size_t bytes) noexcept;

template <class Element>
struct Recycling {
  using value_type = Element;

  bool operator==(const Recycling&) const = default;

  Element* allocate(size_t count) {
    return static_cast<Element*>(take_block(count * sizeof(Element)));
  }
  void deallocate(Element* block, size_t count) noexcept {
    release_block(block, count * sizeof(Element));
  }
};

template <class Element>
using List = std::vector<Element, Recycling<Element>>;

}  // namespace attnc::ort
