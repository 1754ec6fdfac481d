// Quantising, and the paged cache.
#pragma once

#include "runtime/bindings/python/native/library.h"

namespace attnc::python {

void bind_caches(nb::module_& module, nb::class_<Library>& library_class);

}  // namespace attnc::python
