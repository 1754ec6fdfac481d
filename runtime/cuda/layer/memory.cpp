#include "runtime/cuda/layer/memory.h"

#include <utility>

namespace attnc::runtime::cuda {
namespace {

/// Makes a context current while it lives. If that fails, so will the next call of the driver.
class Entered {
 public:
  explicit Entered(Handle context) : is_pushed_(driver().push_context.attempt(context) == 0) {}
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;
  ~Entered() {
    Handle popped = nullptr;
    if (is_pushed_) driver().pop_context.attempt(&popped);
  }

 private:
  bool is_pushed_;
};

}  // namespace

DeviceMemory::DeviceMemory(size_t bytes) {
  if (bytes == 0) return;
  driver().current_context(&context_);
  driver().allocate(&address_, bytes);
}

// A garbage collector may free this during the capture of some other work.
DeviceMemory::~DeviceMemory() {
  if (address_ == 0) return;
  const Entered entered(context_);
  int mode = kRelaxedCapture;
  driver().exchange_capture_mode.attempt(&mode);
  driver().free.attempt(address_);
  driver().exchange_capture_mode.attempt(&mode);
}

// A copy runs on the default stream, for which a non-blocking stream does not wait.
void DeviceMemory::copy(std::span<const Copy> copies) const {
  if (address_ == 0) return;
  const Entered entered(context_);
  driver().synchronize();
  for (const auto [to, from, bytes] : copies) driver().copy(to, from, bytes);
  driver().synchronize();
}

// A source may itself be overwritten, so every run that moves goes through scratch.
void DeviceMemory::reorder(std::span<const int32_t> sources, size_t bytes) const {
  if (address_ == 0) return;
  std::vector<size_t> moved;
  for (size_t n = 0; n < sources.size(); ++n) {
    if (std::cmp_not_equal(sources[n], n)) moved.push_back(n);
  }
  const Entered entered(context_);
  const DeviceMemory scratch(moved.size() * bytes);
  std::vector<Copy> copies(2 * moved.size());
  for (size_t n = 0; n < moved.size(); ++n) {
    const Address between = scratch.address_ + (n * bytes);
    copies[n] = {between, address_ + (sources[moved[n]] * bytes), bytes};
    copies[moved.size() + n] = {address_ + (moved[n] * bytes), between, bytes};
  }
  copy(copies);
}

}  // namespace attnc::runtime::cuda
