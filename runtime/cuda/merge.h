// attnc_merge on CUDA.
#pragma once

#include "runtime/cuda/device.h"

namespace attnc::runtime::cuda {

void merge(const Device& device, const attnc_merge_args& args);

}  // namespace attnc::runtime::cuda
