// What a library's table offers, on the CPU and on CUDA alike.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <span>
#include <string>

#include "runtime/abi/kernel_abi.h"

namespace attnc::runtime {

inline constexpr int64_t kMaxHeadDim = 576;

/// What a plan's kernels are specialised by. Weights need no values, and have a value_dim of 0.
struct Signature {
  attnc_dtype query_type, cache_type;
  int64_t dim, value_dim;

  bool operator==(const Signature&) const = default;
};

const attnc_library& stock_library();

/// The library that the options name, if this runtime can read it.
const attnc_library& checked_library(const attnc_options& options);

/// These fail unless the library was generated for queries or weights, or keys, of this type.
void require_type(const attnc_library& library, attnc_dtype type);
void require_cache_type(const attnc_library& library, attnc_dtype type);

/// The index, in every target's list of heads, of the kernels for a signature. Fails if none fit.
size_t choose_head(const attnc_library& library, const Signature& signature);

/// Such as "bf16 with i8 cache, specialised for head dimension 64".
std::string describe(const attnc_library& library, const Signature& signature);

/// Such as "avx2, sm_80".
std::string list_targets(const attnc_library& library);

/// A library's contents, a line for each fact.
std::string describe(const attnc_library& library);

}  // namespace attnc::runtime
