// A block's shared memory, which faults on any access that a real GPU might order differently.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tests/emulator/program.h"

namespace attnc::emulator {

class SharedMemory {
 public:
  /// The memory starts with bits that are NaN in every floating type.
  SharedMemory(size_t base, size_t size)
      : base_(base), data_(base + size, std::byte{0xFF}), words_((data_.size() + 3) / 4) {}

  const std::byte* read(uint32_t address, int size, int thread) {
    for (Word* word = find(address, size); size > 0; size -= 4, ++word) {
      if (word->written.clashes(epoch_, thread)) race("reads what another wrote");
      word->read.note(epoch_, thread);
    }
    return &data_[address];
  }

  std::byte* write(uint32_t address, int size, int thread) {
    for (Word* word = find(address, size); size > 0; size -= 4, ++word) {
      if (word->written.clashes(epoch_, thread)) race("writes what another wrote");
      if (word->read.clashes(epoch_, thread)) race("writes what another read");
      word->written.note(epoch_, thread);
    }
    return &data_[address];
  }

  /// An asynchronous copy may write at any time from its start until it is waited for.
  void start_copy(uint32_t address, int size, int thread) {
    write(address, size, thread);
    set_arriving(address, size, true);
  }
  std::byte* finish_copy(uint32_t address, int size, int thread) {
    set_arriving(address, size, false);
    return write(address, size, thread);
  }

  void pass_barrier() { ++epoch_; }

 private:
  /// The threads that have used a word since the last barrier.
  struct Use {
    static constexpr int kSeveral = -1;

    bool clashes(int now, int other) const { return epoch == now && thread != other; }
    void note(int now, int other) { *this = {now, clashes(now, other) ? kSeveral : other}; }

    int epoch = 0, thread = 0;
  };

  struct Word {
    Use read, written;
    bool arriving = false;
  };

  [[noreturn]] static void race(const char* what) {
    throw Fault(std::string("a thread ") + what + " in shared memory, with no barrier between");
  }

  Word* find(uint32_t address, int size) {
    if (address < base_ || size_t{address} + size > data_.size())
      throw Fault("an access is outside shared memory");
    if ((address & (size - 1)) != 0) throw Fault("an access to shared memory is misaligned");
    Word* const first = &words_[address / 4];
    if (first->arriving) throw Fault("shared memory is used while a copy to it is in flight");
    return first;
  }

  void set_arriving(uint32_t address, int size, bool arriving) {
    for (int offset = 0; offset < size; offset += 4)
      words_[(address + offset) / 4].arriving = arriving;
  }

  size_t base_;
  std::vector<std::byte> data_;
  std::vector<Word> words_;
  int epoch_ = 1;
};

}  // namespace attnc::emulator
