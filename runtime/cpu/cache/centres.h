// The part that all of a head's keys share, which a quantised cache takes out before it rounds
// them.
//
// A block's step follows its largest component. Where a bias makes a few of those huge in every
// key, as in Qwen2, the differences between keys are lost. The scores get the centre back exactly.
#pragma once

#include <attnc/attnc.h>

#include <vector>

#include "runtime/cpu/cache/converter.h"

namespace attnc::runtime {

/// Sets `centres` to a key for each head, from a sequence's first `tokens` of `k`. They are left
/// empty unless some head's keys share a large part. The caller must have reserved their room.
void choose_centres(const Converter& converter, const attnc_tensor& k, Range tokens,
                    std::vector<float>& centres);

}  // namespace attnc::runtime
