// A library of kernels, and where its calls run.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <attnc/attnc.hpp>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/bindings/python/native/arrays.h"
#include "runtime/bindings/python/native/signals.h"
#include "runtime/bindings/python/native/torch.h"
#include "runtime/cuda/device.h"

namespace attnc::python {

inline constexpr int64_t kMostThreads = 1024;

/// Never unloaded, since layers and threads may outlive the object that loaded it.
struct Library {
  const attnc_library* table;
};

/// Raises a ValueError, or the error that `kMake` makes, unless the condition holds.
template <auto kMake = nb::value_error, class... Values>
void require(bool holds, fmt::format_string<Values...> format, Values&&... values) {
  if (!holds) throw kMake(fmt::format(format, std::forward<Values>(values)...).c_str());
}

/// The text lives as long as the object does.
inline const char* text_or_null(nb::handle text) {
  return text.is_none() ? nullptr : nb::cast<const char*>(text);
}

inline Options options_for(const Library& library, int64_t threads, bool in_torch,
                           const char* arithmetic = nullptr) {
  Options options;
  options.library = library.table;
  options.threads = threads;
  options.arithmetic = arithmetic;
  options.interrupt = interrupt_on_signal();
  if (in_torch) options.executor = openmp_executor();
  return options;
}

/// A call on tensors takes as many threads as PyTorch does, unless `threads` is above 0.
inline int64_t threads_beside(nb::handle x, int64_t threads) {
  const Torch* const torch = threads == 0 ? Torch::of(x) : nullptr;
  return torch ? std::min(torch->threads(), kMostThreads) : threads;
}

/// For a call on the CPU whose first array is `x`.
inline Options options_beside(const Library& library, nb::handle x, int64_t threads,
                              const char* arithmetic = nullptr) {
  return options_for(library, threads_beside(x, threads), Torch::of(x) != nullptr, arithmetic);
}

/// A GPU's ordinal and one of its streams, as PyTorch numbers them.
using Stream = std::pair<int, uintptr_t>;

/// PyTorch makes a context current only once it needs one, and this thread may not have yet.
inline void enter(const Stream& stream) {
  check(runtime::guarded([&] { runtime::cuda::enter_gpu(stream.first); }));
}

inline Options options_for(const Library& library, const Stream& stream) {
  enter(stream);
  Options options;
  options.library = library.table;
  options.target = "cuda";
  return options;
}

void bind_attention(nb::module_& module, nb::class_<Library>& library_class);
void bind_caches(nb::module_& module, nb::class_<Library>& library_class);
void bind_layer(nb::module_& module, nb::class_<Library>& library_class);

}  // namespace attnc::python
