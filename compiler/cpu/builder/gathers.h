// Gathers that often turn out to read neighbours, as those of a spec's arrays do.
#pragma once

#include <Halide.h>

namespace attnc::compiler::cpu {

/// Makes each gather test its indices at run time, and take one load if they ascend by one, descend
/// by one or are all equal. A clamped or wrapped `bias[q - k]` does so in all but a few vectors.
Halide::Internal::Stmt shortcut_gathers(const Halide::Internal::Stmt& stmt);

}  // namespace attnc::compiler::cpu
