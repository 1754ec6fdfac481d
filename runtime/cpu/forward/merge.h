// Merges the outputs of attention over separate sets of keys.
#pragma once

#include <attnc/attnc.h>

#include "runtime/cpu/dispatch.h"

namespace attnc::runtime {

/// Checks the arguments and merges the parts. It treats each part as the partial result of a single
/// key, whose logit is the part's log-sum-exp.
void merge(const Backend& backend, const attnc_merge_args& args);

}  // namespace attnc::runtime
