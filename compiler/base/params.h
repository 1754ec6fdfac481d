// The layout of a spec's params struct, which the header, the table and the kernels share.
#pragma once

#include <cstddef>
#include <vector>

#include "dsl/language/expression.h"

namespace attnc::compiler {

/// Returns where C puts field `index`. One past the last field gives the size of the struct.
size_t param_offset(const std::vector<dsl::Param>& params, size_t index);

/// Returns the bytes of the struct, with each scalar at its default and each array null.
std::vector<std::byte> default_params(const std::vector<dsl::Param>& params);

}  // namespace attnc::compiler
