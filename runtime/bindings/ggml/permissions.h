// What the environment lets the back end compute less exactly, since a host has no flag for it.
#pragma once

#include <attnc/attnc.hpp>
#include <string>

namespace attnc::ggml {

struct Permissions {
  /// The result points into this object.
  Options options() const;
  /// Returns ", tolerance=0.01", or nothing if there is none.
  std::string describe_tolerance() const;

  std::string arithmetic;  ///< ATTNC_ARITHMETIC
  float tolerance = 0;     ///< ATTNC_TOLERANCE
};

/// Reads the environment once. Throws if it has a value that every call would refuse.
const Permissions& permissions();

}  // namespace attnc::ggml
