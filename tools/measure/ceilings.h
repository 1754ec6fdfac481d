// Measures this machine's roofline: its peak arithmetic and its memory bandwidth.
#pragma once

#include "runtime/abi/kernel_abi.h"

namespace attnc::tools {

/// Returns the Gop/s of independent vector multiply-adds, as the best of many short runs. The
/// target must have the arithmetic.
double measure_peak(abi::Target target, int threads,
                    abi::Arithmetic arithmetic = abi::Arithmetic::f32);

/// Returns the GB/s of reading memory that no cache holds, as the best of several runs.
double measure_bandwidth(abi::Target target, int threads);

}  // namespace attnc::tools
