// A block's shared memory, which faults on any access that a real GPU might order differently.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "tests/emulator/clock.h"
#include "tests/emulator/program.h"

namespace attnc::emulator {

/// Ordinary instructions are in the generic proxy, and TMA and `wgmma` in the asynchronous one.
enum class Proxy : uint8_t { generic, asynchronous };

class SharedMemory {
 public:
  /// The memory starts with bits that are NaN in every floating type.
  SharedMemory(size_t base, size_t size, int warps)
      : base_(base),
        warps_(warps),
        data_(base + size, std::byte{0xFF}),
        words_((data_.size() + 3) / 4),
        reads_(words_.size() * warps) {}

  const std::byte* read(uint32_t address, int size, const Accessor& by) {
    for (size_t n = find(address, size); size > 0; size -= 4, ++n) {
      if (words_[n].written.clashes(by)) race("reads what another wrote");
      reads_[(n * warps_) + (by.thread / kLanes)].note(by);
    }
    return &data_[address];
  }

  std::byte* write(uint32_t address, int size, const Accessor& by, Proxy proxy = Proxy::generic) {
    for (size_t n = find(address, size); size > 0; size -= 4, ++n) {
      Word& word = words_[n];
      if (word.products > 0) throw Fault("shared memory is written while a wgmma reads it");
      if (word.written.clashes(by)) race("writes what another wrote");
      for (int w = 0; w < warps_; ++w) {
        if (reads_[(n * warps_) + w].clashes(by)) race("writes what another read");
      }
      word.written = Use::of(by);
      word.proxy = proxy;
    }
    return &data_[address];
  }

  /// An asynchronous copy may write at any time from its start until it is waited for.
  void start_copy(uint32_t address, int size, const Accessor& by) {
    write(address, size, by);
    for (int n = 0; n < size / 4; ++n) words_[(address / 4) + n].arriving = true;
  }
  std::byte* finish_copy(uint32_t address, int size, const Accessor& by, Proxy proxy) {
    for (int n = 0; n < size / 4; ++n) words_[(address / 4) + n] = {Use::of(by), 0, proxy};
    return &data_[address];
  }

  /// Likewise, a `wgmma` may read 16 bytes at any time from its start until it is waited for.
  void start_product(uint32_t address, const Accessor& by) {
    read(address, 16, by);
    for (Word& word : std::span(words_).subspan(address / 4, 4)) {
      const int writer = word.written.warp;
      if (word.proxy == Proxy::generic && word.written.time >= by.clock.fenced[writer])
        throw Fault("a wgmma reads what a thread wrote, with no proxy fence between");
      ++word.products;
    }
  }
  const std::byte* finish_product(uint32_t address, const Accessor& by) {
    for (Word& word : std::span(words_).subspan(address / 4, 4)) --word.products;
    return read(address, 16, by);
  }

 private:
  /// The last use of a word by one warp.
  struct Use {
    static constexpr int16_t kSeveral = -1;

    static Use of(const Accessor& by) {
      const auto warp = static_cast<int16_t>(by.thread / kLanes);
      return {by.clock.after[warp], warp, static_cast<int16_t>(by.thread)};
    }
    bool clashes(const Accessor& by) const {
      return time >= by.clock.after[warp] && thread != by.thread;
    }
    void note(const Accessor& by) {
      const bool shared = clashes(by);
      *this = of(by);
      if (shared) thread = kSeveral;
    }

    int time = -1;
    int16_t warp = 0, thread = 0;
  };

  struct Word {
    Use written;
    int16_t products = 0;
    Proxy proxy = Proxy::generic;
    bool arriving = false;
  };

  [[noreturn]] static void race(const char* what) {
    throw Fault(std::string("a thread ") + what + " in shared memory, with no barrier between");
  }

  size_t find(uint32_t address, int size) const {
    if (address < base_ || size_t{address} + size > data_.size())
      throw Fault("an access is outside shared memory");
    if ((address & (size - 1)) != 0) throw Fault("an access to shared memory is misaligned");
    if (words_[address / 4].arriving)
      throw Fault("shared memory is used while a copy to it is in flight");
    return address / 4;
  }

  size_t base_;
  int warps_;
  std::vector<std::byte> data_;
  std::vector<Word> words_;
  std::vector<Use> reads_;  // by word, and then by warp
};

/// TMA and `wgmma` permute the 16-byte chunks of each `span` bytes by the address's higher bits.
inline uint32_t swizzled(uint32_t address, uint32_t span) {
  return address ^ ((address >> 3) & (span - 16));
}

}  // namespace attnc::emulator
