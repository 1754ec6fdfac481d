// The layer, with its products and rotation in f64.
#pragma once

#include <attnc/attnc.h>

#include "tools/reference/attention.h"

namespace attnc::reference {

/// Compares `args.y` with the reference. The call must have no cache, and the layer no pruned head
/// or scaled rotation.
Distance compare_layer(const attnc_layer_config& config, const attnc_layer_args& args,
                       const dsl::Spec& spec = {});

}  // namespace attnc::reference
