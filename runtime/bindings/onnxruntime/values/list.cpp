#include "runtime/bindings/onnxruntime/values/list.h"

#include <array>
#include <cstdint>
#include <new>

namespace attnc::ort {
namespace {

constexpr size_t kBlockBytes = 128;

/// It has no destructor, so a list that outlives the end of its thread can still be released.
struct Spares {
  std::array<void*, 512> blocks;
  size_t count;
  enum class State : uint8_t { unused, open, closed } state;
};
thread_local Spares spares{};

struct SparesOwner {
  ~SparesOwner() {
    spares.state = Spares::State::closed;
    while (spares.count > 0) ::operator delete(spares.blocks[--spares.count]);
  }
};

}  // namespace

void* take_block(size_t bytes) {
  if (bytes > kBlockBytes) return ::operator new(bytes);
  Spares& own = spares;
  return own.count > 0 ? own.blocks[--own.count] : ::operator new(kBlockBytes);
}

void release_block(void* block, size_t bytes) noexcept {
  Spares& own = spares;
  if (own.state == Spares::State::unused) {
    thread_local const SparesOwner owner;
    own.state = Spares::State::open;
  }
  if (bytes > kBlockBytes || own.state == Spares::State::closed || own.count == own.blocks.size()) {
    ::operator delete(block);
  } else {
    own.blocks[own.count++] = block;
  }
}

}  // namespace attnc::ort
