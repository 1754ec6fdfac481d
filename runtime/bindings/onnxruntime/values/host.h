// What ONNX Runtime lends to a node while it runs: memory and threads.
#pragma once

#define ORT_API_MANUAL_INIT
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <onnxruntime_cxx_api.h>

#include <attnc/attnc.hpp>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

namespace attnc::ort {

/// While a session is made, this leaves some nodes to ONNX Runtime. In a run, it fails the run.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> reason, Arguments&&... arguments) {
  throw Refusal(fmt::format(reason, std::forward<Arguments>(arguments)...));
}

template <class... Arguments>
void require(bool holds, fmt::format_string<Arguments...> reason, Arguments&&... arguments) {
  if (!holds) refuse(reason, std::forward<Arguments>(arguments)...);
}

/// The provider's options.
struct Settings {
  /// Their executor is the threads of whichever run makes a call.
  Options options() const;

  std::string arithmetic;  ///< Empty: attnc's default.
  int64_t threads = attnc_default_threads();
};

/// One run of one node. While it lives, the functions below serve its thread from the session.
class Running {
 public:
  Running(OrtKernelContext* context, const Settings& settings);
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running();

  Ort::KernelContext context;
  Ort::Allocator arena;
  Options options;
};

/// The options of this thread's run.
Options current_options();

/// Memory that was allocated in a run must be released in it.
std::shared_ptr<void> allocate(size_t bytes);

/// Calls `work(begin, end)` on pieces of [0, count). Each index stands for `cost` elements.
void in_parallel(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& work);

}  // namespace attnc::ort
