// The thread pool that runs a call when the caller supplies no executor.
#pragma once

#include <cstdint>

namespace attnc::runtime {

/// Calls `task(data, 0)`, while up to `count - 1` other threads call it with other indices.
///
/// An index that no thread has taken by the time the first call returns is dropped, so the calls
/// must draw on one shared queue. The caller therefore never waits for a thread to wake, and it is
/// safe to call this from many threads, from inside a task, or after fork.
void run_on_pool(int32_t count, void (*task)(void* data, int32_t index), void* data);

}  // namespace attnc::runtime
