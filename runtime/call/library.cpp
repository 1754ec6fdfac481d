#include "runtime/call/library.h"

#include <algorithm>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/range.h"
#include "runtime/base/tensor.h"

extern "C" const attnc_library attnc_stock_library;

namespace attnc::runtime {
namespace {

std::span<const abi::HeadShape> heads_of(const attnc_library& library) {
  return {library.heads, library.heads + library.head_count};
}

std::string label_of(const abi::HeadShape& head) {
  if (head.dim == 0) return "any";
  if (head.dim == head.value_dim) return std::to_string(head.dim);
  return fmt::format("{} with value dimension {}", head.dim, head.value_dim);
}

template <class Items, class Name>
std::string list_of(const Items& items, Name name, std::string list = {}) {
  for (const auto& item : items) list.append(list.empty() ? "" : ", ").append(name(item));
  return list;
}

bool has_type(uint32_t bits, attnc_dtype type) { return (bits >> kernel_type(type) & 1) != 0; }

std::string types_in(uint32_t bits) {
  std::vector<attnc_dtype> types = {ATTNC_F32, ATTNC_F16,  ATTNC_BF16,
                                    ATTNC_I8,  ATTNC_Q8_0, ATTNC_Q4_0};
  std::erase_if(types, [&](attnc_dtype type) { return !has_type(bits, type); });
  return list_of(types, type_name);
}

std::string arithmetics_in(const attnc_library& library) {
  std::vector<abi::Arithmetic> all(abi::kArithmetics.begin(), abi::kArithmetics.end());
  std::erase_if(all, [&](abi::Arithmetic arithmetic) {
    return std::ranges::none_of(std::span(library.targets, library.target_count),
                                [&](const auto& cpu) { return cpu.steps.softmax[arithmetic]; });
  });
  return all.empty() ? "by type" : list_of(all, [](abi::Arithmetic a) { return name_of(a); });
}

}  // namespace

const attnc_library& stock_library() { return attnc_stock_library; }

const attnc_library& checked_library(const attnc_options& options) {
  const attnc_library& library = options.library ? *options.library : attnc_stock_library;
  if (library.abi_version != abi::kVersion) {
    unsupported(
        "the library was generated for kernel ABI {}, but this runtime has ABI {}; generate it "
        "again with attnc {}",
        library.abi_version, abi::kVersion, ATTNC_VERSION_TEXT);
  }
  return library;
}

void require_type(const attnc_library& library, attnc_dtype type) {
  if (has_type(library.types, type)) return;
  unsupported(
      "library '{}' has no {} kernels; it has {}. Add the type to the spec's dtype, or to --dtype",
      library.name, type_name(type), types_in(library.types));
}

void require_cache_type(const attnc_library& library, attnc_dtype type) {
  if (has_type(library.cache_types, type)) return;
  unsupported(
      "library '{}' has no kernels for {} keys and values; it has {}. Add the type to the spec's "
      "dtype or cache_dtype",
      library.name, type_name(type), types_in(library.cache_types));
}

std::string name_cache_types(const Signature& signature) {
  std::string keys(type_name(signature.cache_type));
  if (signature.value_type == signature.cache_type) return keys;
  return fmt::format("{} and {}", keys, type_name(signature.value_type));
}

void refuse_backward(const attnc_library& library) {
  unsupported(
      "library '{}' was generated without a backward pass; add 'backward = true' to its spec, or "
      "generate it with --backward",
      library.name);
}

size_t choose_head(const attnc_library& library, const Signature& signature) {
  const int64_t dim = signature.dim;
  const int64_t value_dim = signature.value_dim;
  const auto all = heads_of(library);
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].dim == dim && (all[i].value_dim == value_dim || value_dim == 0)) return i;
  }
  if (std::max(dim, value_dim) > kMaxHeadDim) {
    unsupported("head dimension {} is above the limit of {}", std::max(dim, value_dim),
                kMaxHeadDim);
  }
  if (all.front().dim == 0) return 0;
  const bool plain = value_dim == dim || value_dim == 0;
  // No command is suggested: one made of flags would replace the library without its mask or types.
  unsupported(
      "library '{}' has no kernel for head dimension {}; it has {}. Add {} to the spec's head_dim "
      "(or --head-dim){}, and generate it again",
      library.name, label_of({i32(dim), i32(plain ? dim : value_dim)}), list_of(all, label_of), dim,
      plain ? "" : fmt::format(" and {} to its value_dim (or --value-dim)", value_dim));
}

std::string describe(const attnc_library& library, const Signature& signature) {
  std::string text(type_name(signature.query_type));
  if (signature.cache_type != signature.query_type || signature.value_type != signature.query_type)
    text += fmt::format(" with {} cache", name_cache_types(signature));
  const abi::HeadShape& head = library.heads[choose_head(library, signature)];
  return text + (head.dim == 0 ? ", general kernel"
                               : ", specialised for head dimension " + label_of(head));
}

std::string list_targets(const attnc_library& library) {
  return list_of(
      std::span(library.cuda_targets, library.cuda_target_count),
      [](const auto& gpu) { return abi::name_of(gpu.target); },
      list_of(std::span(library.targets, library.target_count),
              [](const auto& cpu) { return abi::name_of(cpu.target); }));
}

std::string describe(const attnc_library& library) {
  return fmt::format(
      "library: {} (kernel ABI {})\ntargets: {}\nhead dimensions: {}\ntypes: {}\ncache types: {}\n"
      "arithmetic: {}\n",
      library.name, library.abi_version, list_targets(library),
      list_of(heads_of(library), label_of), types_in(library.types), types_in(library.cache_types),
      arithmetics_in(library));
}

}  // namespace attnc::runtime
