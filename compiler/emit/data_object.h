// An ELF object file that holds one constant data structure, so that the kernel table needs no C
// compiler and can be cross-built.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "runtime/abi/kernel_abi.h"

namespace attnc::compiler {

/// The structure is built in place, from the runtime's own types: every target is little-endian
/// with 64-bit pointers, so they are laid out here as they are there. Pointers are left null, and
/// `point` and `link` record what the linker shall put in them.
class DataObject {
 public:
  /// Zeroed elements that stay where they are. The first allocation is the exported symbol.
  template <class T>
  std::span<T> allocate(size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    return {reinterpret_cast<T*>(allocate_bytes(count * sizeof(T))), count};
  }

  /// Allocates elements, and makes `field` point to them.
  template <class T, class Pointee>
  std::span<T> point(const Pointee*& field, size_t count) {
    relocations_.push_back({offset_of(static_cast<void*>(&field)), {}, size_});
    return allocate<T>(count);
  }

  void point(const char*& field, std::string_view text) { point_at(field, store(text).data()); }

  /// A copy in this object, with a zero after it.
  std::string_view store(std::string_view bytes);

  /// Makes `field` point to something that is already in this object.
  template <class Pointee>
  void point_at(const Pointee*& field, const void* inside) {
    relocations_.push_back({offset_of(static_cast<void*>(&field)), {}, offset_of(inside)});
  }

  /// Makes `field` point to a function of another object, and hides that from outside the program.
  template <class Args>
  void link(abi::Kernel<Args>& field, const std::string& function) {
    relocations_.push_back({offset_of(static_cast<void*>(&field)), function, 0});
  }

  std::string to_elf(const std::string& symbol, abi::Target target) const;

 private:
  struct Relocation {
    size_t offset;
    std::string symbol;  // empty: the structure itself
    size_t addend;
  };

  void* allocate_bytes(size_t size);
  size_t offset_of(const void* field) const;

  std::deque<std::vector<uint64_t>> chunks_;
  size_t size_ = 0;
  std::vector<Relocation> relocations_;
};

}  // namespace attnc::compiler
