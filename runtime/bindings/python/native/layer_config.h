// A layer's configuration as a dict of its fields, in both directions. A field may be left out.
#pragma once

#include <attnc/attnc.hpp>

#include "runtime/bindings/python/native/options.h"

namespace attnc::python {

class LayerFields {
 public:
  /// Takes the matrices and any fields that were saved, and then the user's keywords.
  explicit LayerFields(const nb::dict& fields, const nb::dict& options = {},
                       nb::handle scaling = nb::none());

  LayerSettings config;

 private:
  Views views_;
  Reader reader_;
};

/// Adds the reader of checkpoints, and its families.
void bind_checkpoints(nb::module_& module);

}  // namespace attnc::python
