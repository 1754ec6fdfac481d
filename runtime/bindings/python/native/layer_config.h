// A layer's configuration as a dict of its fields, in both directions. A field may be left out.
#pragma once

#include <attnc/attnc.hpp>

#include "runtime/bindings/python/native/arrays.h"

namespace attnc::python {

/// The package has checked the length of each list.
struct LayerFields {
  explicit LayerFields(const nb::dict& fields);
  LayerFields(const LayerFields&) = delete;
  LayerFields& operator=(const LayerFields&) = delete;

  Views views;
  RotaryScaling scaling;
  LayerConfig config;
};

/// Adds the reader of checkpoints, and its families.
void bind_checkpoints(nb::module_& module);

}  // namespace attnc::python
