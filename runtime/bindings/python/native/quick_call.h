// Attention with only the commonest options, on arrays that the package has not checked.
#pragma once

#include <optional>

#include "runtime/bindings/python/native/library.h"

namespace attnc::python {

/// Returns false, having written nothing, unless the call is plainly valid.
bool try_attend(const Library& library, nb::handle q, nb::handle k, nb::handle v, nb::handle out,
                bool causal, std::optional<double> scale, const nb::dict& params, int64_t threads,
                bool in_torch);

}  // namespace attnc::python
