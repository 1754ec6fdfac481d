// A library of kernels, and the parts of a call that attention and the layer share.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <attnc/attnc.hpp>
#include <functional>
#include <utility>

#include "runtime/base/arena.h"
#include "runtime/base/range.h"
#include "runtime/bindings/python/native/arrays.h"
#include "runtime/bindings/python/native/gpu.h"
#include "runtime/bindings/python/native/openmp.h"
#include "runtime/bindings/python/native/signals.h"
#include "runtime/call/param_block.h"

namespace attnc::python {

/// Never unloaded, since layers and threads may outlive the object that loaded it.
struct Library {
  const attnc_library* table;
};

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

inline Options options_for(const Library& library, const Stream& stream) {
  enter(stream);
  Options options;
  options.library = library.table;
  options.target = "cuda";
  return options;
}

/// Calls `use(workspace, size)`. Each thread keeps its workspace unless it is very large, since a
/// fresh one would be faulted in page by page each time.
inline void with_workspace(size_t size, const std::function<void(void*, size_t)>& use) {
  constexpr size_t kMostToKeep = size_t{256} << 20;
  struct Workspace {
    runtime::Buffer memory;
    size_t size = 0;
  };
  thread_local Workspace kept;
  if (size > kMostToKeep) {
    use(runtime::allocate(size).get(), size);
    return;
  }
  // It is taken out while in use, because a signal handler may make a call of its own.
  Workspace taken = std::exchange(kept, {});
  if (taken.size < size) taken = {runtime::allocate(size), size};
  use(taken.memory.get(), size);
  kept = std::move(taken);
}

inline runtime::ParamBlock fill_params(const Library& library, nb::handle values, Views& views) {
  runtime::ParamBlock block(*library.table);
  for (const auto [name, value] : nb::cast<nb::dict>(values)) {
    const abi::Param* const param = block.find(nb::cast<std::string_view>(name));
    if (!param) throw nb::key_error(nb::cast<const char*>(name));
    if (param->rank > 0) {
      const Array& array = views.hold(value);
      abi::Param::Array field = {array.data()};
      for (int axis = 0; axis < param->rank; ++axis)
        field.shape.at(axis) = runtime::i32(std::min<size_t>(array.shape(axis), INT32_MAX));
      block.set(*param, field);
    } else if (param->kind == abi::Param::kReal) {
      block.set(*param, nb::cast<float>(value));
    } else {
      block.set(*param, nb::cast<int32_t>(value));
    }
  }
  return block;
}

inline StatisticsArgs statistics_of(const nb::dict& fields, Views& views) {
  StatisticsArgs statistics;
  statistics.entropy = views.tensor(fields["entropy"]);
  statistics.distance = views.tensor(fields["distance"]);
  if (!fields.contains("keys")) return statistics;
  statistics.keys = views.data<int32_t>(fields["keys"]);
  statistics.key_weights = views.tensor(fields["key_weights"]);
  return statistics;
}

}  // namespace attnc::python
