// The two limits that no kernel can pass on this machine.
#pragma once

#include <string>

#include "runtime/kernel_abi.h"

namespace attnc::tools {

/// GFLOP/s of independent multiply-adds in a target's vectors. The best of a few short runs.
double measure_peak(abi::Target target, int threads);

/// GB/s of reading memory that no cache holds. Likewise.
double measure_bandwidth(abi::Target target, int threads);

/// The CPU's name and model number, which is how tuning files tell machines apart.
std::string machine_name();

}  // namespace attnc::tools
