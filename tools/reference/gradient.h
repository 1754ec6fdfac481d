// The gradient of attention in f64, computed for one query and one key at a time.
#pragma once

#include "tools/reference/attention.h"

namespace attnc::reference {

/// Compares every gradient that was asked for, as one vector. It reads neither `out` nor `lse`.
Distance compare_gradients(const attnc_attention_args& args, const attnc_gradient_args& gradients,
                           const dsl::Spec& spec = {});

}  // namespace attnc::reference
