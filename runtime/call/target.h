// Tells whether a call is meant for the CPU or for CUDA, and refuses what the other one offers.
#pragma once

#include <attnc/attnc.h>

#include <string_view>

namespace attnc::runtime {

/// Whether `target`, which may be null, is "cuda" or a name such as "sm_80".
bool names_cuda(const char* target);

/// Whether the options, which may be null, name a CUDA target.
bool wants_cuda(const attnc_options* options);

/// Fails if the options name a CUDA target. `what` names the feature that only the CPU offers.
void refuse_cuda(const attnc_options* options, std::string_view what);

/// Fails if a call on the CPU was given a CUDA stream.
void refuse_stream(const void* stream);

}  // namespace attnc::runtime
