// The arithmetic that a caller permits.
#pragma once

#include <attnc/attnc.h>

#include <optional>
#include <span>

#include "runtime/abi/arithmetic.h"

namespace attnc::runtime {

using abi::Arithmetic;

/// What the options name, if anything. Fails on a name that is no arithmetic's.
std::optional<Arithmetic> checked_arithmetic(const attnc_options& options);

/// The arithmetics that are at least as exact as `permitted`, fastest first. The last is f32.
std::span<const Arithmetic> at_least_as_exact(Arithmetic permitted);

}  // namespace attnc::runtime
