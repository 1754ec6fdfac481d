#include "tests/support/allocations.h"

#include <cstdlib>
#include <new>

attnc::test::Allocations& attnc::test::allocations() {
  thread_local Allocations mine;
  return mine;
}

// Each form is here, since a sanitizer would otherwise supply some and check them against the rest.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
void* operator new(size_t size, const std::nothrow_t&) noexcept {
  attnc::test::Allocations& all = attnc::test::allocations();
  all.bytes += static_cast<int64_t>(size);
  return all.count++ == all.failing ? nullptr : std::malloc(size);
}
void* operator new(size_t size) {
  if (void* memory = operator new(size, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void* operator new[](size_t size) { return operator new(size); }
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { operator delete(memory); }
void operator delete[](void* memory) noexcept { operator delete(memory); }
void operator delete[](void* memory, size_t) noexcept { operator delete(memory); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
