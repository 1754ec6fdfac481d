// The two limits that no kernel can pass on this machine.
#pragma once

#include "runtime/abi/kernel_abi.h"

namespace attnc::tools {

/// GFLOP/s of independent multiply-adds in a target's vectors. The best of many short runs.
double measure_peak(abi::Target target, int threads);

/// GB/s of reading memory that no cache holds. Likewise.
double measure_bandwidth(abi::Target target, int threads);

}  // namespace attnc::tools
