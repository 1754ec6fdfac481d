// Sets the floating-point mode for a call, and restores the caller's afterwards.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace attnc::runtime {

/// While this lives, arithmetic rounds to nearest and never traps. Its destructor restores the
/// caller's mode and exception flags.
class FloatMode {
 public:
  /// Kernels flush denormals. A sharply peaked softmax produces many, and some CPUs take a hundred
  /// cycles over each.
  enum Denormals : uint8_t { kKept, kFlushed };

  explicit FloatMode(Denormals denormals) : saved_(read()) {
    write(denormals == kFlushed ? kDefault | kFlush : kDefault);
  }
  ~FloatMode() { write(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#ifdef __x86_64__
  static constexpr uint64_t kDefault = _MM_MASK_MASK;
  static constexpr uint64_t kFlush = _MM_FLUSH_ZERO_ON | 0x40;  // 0x40 is denormals-are-zero.

  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(mode); }
#else
  // The control register is the low half, and the status register the high one.
  static constexpr uint64_t kDefault = 0;
  static constexpr uint64_t kFlush = 1 << 24;

  static uint64_t read() {
    uint64_t control = 0;
    uint64_t status = 0;
    asm volatile("mrs %0, fpcr; mrs %1, fpsr" : "=r"(control), "=r"(status));
    return control | (status << 32);
  }
  static void write(uint64_t mode) {
    asm volatile("msr fpcr, %0; msr fpsr, %1" ::"r"(mode & UINT32_MAX), "r"(mode >> 32) : "memory");
  }
#endif

  uint64_t saved_;
};

}  // namespace attnc::runtime
