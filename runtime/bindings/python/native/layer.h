// The layer and its cache, for Python.
#pragma once

#include "runtime/bindings/python/native/library.h"

namespace attnc::python {

void bind_layer(nb::module_& module, nb::class_<Library>& library_class);

}  // namespace attnc::python
