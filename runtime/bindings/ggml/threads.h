// ggml's threads, for attnc's tasks.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>

namespace attnc::ggml {

/// Runs on the OpenMP team of ggml's CPU back end, whose size is what `threads` holds at the time.
/// If that back end has no OpenMP, the executor is zero, which means attnc's own pool.
attnc_executor executor_on(int32_t& threads);

}  // namespace attnc::ggml
