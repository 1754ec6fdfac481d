#include "runtime/bindings/onnxruntime/values/host.h"

#include <algorithm>
#include <exception>
#include <vector>

namespace attnc::ort {
namespace {

// A layer keeps one executor, but each run has a context of its own, and runs may overlap.
thread_local Running* running = nullptr;

template <class Task>
void run_tasks(size_t count, Task task) {
  const auto entry = [](void* data, size_t i) { (*static_cast<Task*>(data))(i); };
  if (running && count > 1) {
    running->context.ParallelFor(entry, count, 0, &task);
  } else {
    for (size_t i = 0; i < count; ++i) task(i);
  }
}

const OrtMemoryInfo& arena_of_the_cpu() {
  // It is never released, since ONNX Runtime may be unloaded before this library is.
  static const OrtMemoryInfo* const info =
      Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault).release();
  return *info;
}

}  // namespace

Options Settings::options() const {
  Options options;
  options.threads = threads;
  options.arithmetic = arithmetic.empty() ? nullptr : arithmetic.c_str();
  options.executor.parallel_for = [](void*, int32_t count, void (*task)(void*, int32_t),
                                     void* data) {
    run_tasks(count, [&](size_t i) { task(data, static_cast<int32_t>(i)); });
  };
  return options;
}

Running::Running(OrtKernelContext* context, const Settings& settings)
    : context(context),
      arena(this->context.GetAllocator(arena_of_the_cpu())),
      options(settings.options()) {
  running = this;
}

Running::~Running() { running = nullptr; }

Options current_options() { return running ? running->options : Settings().options(); }

// The heap would map a large block afresh in every run, and the arena takes a lock for a small one.
std::shared_ptr<void> allocate(size_t bytes) {
  constexpr size_t kSmall = 4096;
  if (!running || bytes <= kSmall)
    return {::operator new(bytes), [](void* memory) { ::operator delete(memory); }};
  Ort::Allocator& arena = running->arena;
  return {arena.Alloc(bytes), [&arena](void* memory) { arena.Free(memory); }};
}

void in_parallel(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& work) {
  constexpr int64_t kWorthAThread = 1 << 15;
  const int64_t threads = running ? running->options.threads : 1;
  const int64_t pieces = std::min({count, count * cost / kWorthAThread, 4 * threads});
  if (pieces <= 1) {
    work(0, count);
    return;
  }
  std::vector<std::exception_ptr> failures(pieces);
  run_tasks(pieces, [&](size_t index) {
    const auto piece = static_cast<int64_t>(index);
    try {
      work(count * piece / pieces, count * (piece + 1) / pieces);
    } catch (...) {
      failures[piece] = std::current_exception();
    }
  });
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace attnc::ort
