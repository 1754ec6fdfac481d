// What a library's table offers, on the CPU and on CUDA alike.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <span>
#include <string>

#include "runtime/abi/kernel_abi.h"

namespace attnc::runtime {

inline constexpr int64_t kMaxHeadDim = 576;

/// The types and dimensions that select a plan's kernels. A call for the softmax weights has no
/// values, so its value_dim is 0.
struct Signature {
  attnc_dtype query_type, cache_type;
  int64_t dim, value_dim;
  attnc_dtype value_type = cache_type;  ///< `cache_type` is that of the keys.

  bool operator==(const Signature&) const = default;
};

const attnc_library& stock_library();

/// Returns the library that the options name. Fails if it was generated for another kernel ABI.
const attnc_library& checked_library(const attnc_options& options);

/// These fail unless the library has kernels for the type. The first is for queries and a layer's
/// weights, and the second for keys and values.
void require_type(const attnc_library& library, attnc_dtype type);
void require_cache_type(const attnc_library& library, attnc_dtype type);

/// Returns "f16", or "q8_0 and q4_0" if the values have another type than the keys.
std::string name_cache_types(const Signature& signature);

[[noreturn]] void refuse_backward(const attnc_library& library);

/// Returns the index of a signature's kernels, which is the same in every target's list of head
/// dimensions. Fails if the library has none that fit.
size_t choose_head(const attnc_library& library, const Signature& signature);

/// Returns a phrase such as "bf16 with i8 cache, specialised for head dimension 64".
std::string describe(const attnc_library& library, const Signature& signature);

/// Returns a list such as "avx2, sm_80".
std::string list_targets(const attnc_library& library);

/// Describes a library's contents, with one line for each fact.
std::string describe(const attnc_library& library);

}  // namespace attnc::runtime
