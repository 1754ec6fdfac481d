// Where a call on CUDA tensors runs.
#pragma once

#include <attnc/attnc.hpp>
#include <cstdint>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/cuda/device.h"

namespace attnc::python {

/// A GPU's ordinal and one of its streams, as PyTorch numbers them.
using Stream = std::pair<int, uintptr_t>;

/// PyTorch makes a context current only once it needs one, and this thread may not have yet.
inline void enter(const Stream& stream) {
  check(runtime::guarded([&] { runtime::cuda::enter_gpu(stream.first); }));
}

inline void* handle_of(const Stream& stream) {
  return reinterpret_cast<void*>(stream.second);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace attnc::python
