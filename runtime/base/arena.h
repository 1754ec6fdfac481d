// Divides a workspace into scratch arrays. The same code measures it first, so the two agree.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <new>

#include "runtime/base/error.h"

namespace attnc::runtime {

inline constexpr size_t kCacheLine = 64;

class Arena {
 public:
  /// This arena only measures, and returns null pointers.
  Arena() = default;
  explicit Arena(void* workspace) : base_(static_cast<std::byte*>(workspace)) {
    used_ = -reinterpret_cast<uintptr_t>(workspace) % kCacheLine;
  }

  /// Returns uninitialised room for `count` x `each` elements, aligned to a cache line.
  template <class T>
  T* take(int64_t count, int64_t each = 1) {
    constexpr size_t kLimit = std::numeric_limits<int64_t>::max() / 2;
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, each * sizeof(T), &bytes) || bytes > kLimit - used_) {
      throw std::bad_alloc();
    }
    T* const start = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
    return start;
  }

  /// How large a workspace of any alignment must be to hold what was taken.
  size_t required() const { return used_ + kCacheLine; }

 private:
  std::byte* base_ = nullptr;
  size_t used_ = 0;
};

/// Returns the size of the workspace that `Scratch(arena, arguments...)` needs.
template <class Scratch, class... Arguments>
size_t size_of(const Arguments&... arguments) {
  Arena counter;
  const Scratch scratch(counter, arguments...);
  return counter.required();
}

inline void require_workspace(const void* workspace, size_t size, size_t needed) {
  require(workspace != nullptr, "workspace is null, but {} bytes are needed", needed);
  require(size >= needed, "the workspace has {} bytes, but {} are needed", size, needed);
}

using Buffer = std::unique_ptr<std::byte[]>;  // NOLINT(modernize-avoid-c-arrays)

/// The memory is left uninitialised, so pages that are never used are never touched.
inline Buffer allocate(size_t bytes) { return Buffer(new std::byte[bytes]); }

}  // namespace attnc::runtime
