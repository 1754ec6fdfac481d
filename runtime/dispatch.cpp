#include "runtime/dispatch.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/error.h"
#include "runtime/tensor.h"

extern "C" const attnc_library attnc_stock_library;

namespace attnc::runtime {
namespace {

std::span<const abi::TargetKernels> targets_of(const attnc_library& library) {
  return {library.targets, library.targets + library.target_count};
}

std::span<const abi::HeadKernels> heads_of(const abi::TargetKernels& kernels) {
  return {kernels.heads, kernels.heads + kernels.head_count};
}

std::string_view name_of(const abi::TargetKernels& kernels) {
  return abi::kTargetNames.at(static_cast<size_t>(kernels.target));
}

std::string shape_of(const abi::HeadKernels& head) {
  if (head.dim == 0) return "any";
  if (head.dim == head.value_dim) return std::to_string(head.dim);
  return fmt::format("{} with value dimension {}", head.dim, head.value_dim);
}

template <class Items, class Name>
std::string list_of(const Items& items, Name name) {
  std::string list;
  for (const auto& item : items) list.append(list.empty() ? "" : ", ").append(name(item));
  return list;
}

bool has_type(uint32_t bits, attnc_dtype type) { return (bits >> kernel_type(type) & 1) != 0; }

std::string types_in(uint32_t bits) {
  std::vector<attnc_dtype> types = {ATTNC_F32, ATTNC_F16, ATTNC_BF16, ATTNC_I8};
  std::erase_if(types, [&](attnc_dtype type) { return !has_type(bits, type); });
  return list_of(types, type_name);
}

const abi::TargetKernels& choose_target(const attnc_library& library, const char* forced) {
  if (!forced) forced = std::getenv("ATTNC_TARGET");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view wanted = forced ? forced : "";
  const auto all = targets_of(library);
  if (wanted.empty()) {
    const auto best = std::ranges::find_if(all.rbegin(), all.rend(),
                                           [](const auto& t) { return can_run(t.target); });
    if (best != all.rend()) return *best;
    unsupported(
        "this CPU runs none of the targets of library '{}' ({}); generate it with --target host",
        library.name, list_of(all, name_of));
  }
  const auto named = std::ranges::find(all, wanted, name_of);
  if (named == all.end()) {
    unsupported(
        "target '{}' was asked for, by ATTNC_TARGET or the options, but library '{}' has {}",
        wanted, library.name, list_of(all, name_of));
  }
  if (!can_run(named->target))
    unsupported("target '{}' was asked for, but this CPU cannot run it", wanted);
  return *named;
}

const abi::HeadKernels& choose_head(const Backend& backend, const Signature& wanted) {
  const auto all = heads_of(*backend.kernels);
  for (const abi::HeadKernels& head : all) {
    if (head.dim == wanted.dim && (head.value_dim == wanted.value_dim || wanted.value_dim == 0)) {
      return head;
    }
  }
  if (std::max(wanted.dim, wanted.value_dim) > kMaxHeadDim) {
    unsupported("head dimension {} is above the limit of {}",
                std::max(wanted.dim, wanted.value_dim), kMaxHeadDim);
  }
  if (all.front().dim == 0) return all.front();
  const bool plain = wanted.value_dim == wanted.dim || wanted.value_dim == 0;
  unsupported(
      "library '{0}' has no kernel for head dimension {1}; it has {2}. Add it to the spec, or run: "
      "attnc generate --name {0} --head-dim {3}{4} --dtype {5} -o DIR",
      backend.library->name,
      shape_of({i32(wanted.dim), i32(plain ? wanted.dim : wanted.value_dim)}),
      list_of(all, shape_of), wanted.dim,
      plain ? "" : fmt::format(" --value-dim {}", wanted.value_dim), type_name(wanted.query_type));
}

}  // namespace

Workers checked_workers(int64_t threads, const attnc_executor& executor) {
  require(threads >= 0 && threads <= Workers::kMaxThreads,
          "threads is {}; it must be from 1 to {}, or 0 for the default", threads,
          Workers::kMaxThreads);
  return {threads > 0 ? threads : attnc_default_threads(), executor};
}

Backend::Backend(const attnc_options* options) {
  const attnc_options given = options ? checked_struct(options, "options") : attnc_options{};
  library = given.library ? given.library : &attnc_stock_library;
  if (library->abi_version != abi::kVersion) {
    unsupported(
        "the library was generated for kernel ABI {}, but this runtime has ABI {}; generate it "
        "again with attnc {}",
        library->abi_version, abi::kVersion, attnc_version());
  }
  kernels = &choose_target(*library, given.target);
  workers = checked_workers(given.threads, given.executor);
}

void Backend::require_type(attnc_dtype type) const {
  if (has_type(library->types, type)) return;
  unsupported(
      "library '{}' has no {} kernels; it has {}. Add the type to the spec's dtype, or to --dtype",
      library->name, type_name(type), types_in(library->types));
}

Selection::Selection(const Backend& backend, const Signature& signature)
    : backend(backend), signature(signature), head(&choose_head(backend, signature)) {
  if (!has_type(backend.library->cache_types, signature.cache_type)) {
    unsupported(
        "library '{}' has no kernels for {} keys and values; it has {}. Add the type to the spec's "
        "dtype or cache_dtype",
        backend.library->name, type_name(signature.cache_type),
        types_in(backend.library->cache_types));
  }
  const abi::Products& in_place = head->decode.at(kernel_type(signature.cache_type));
  decode = in_place.score ? &in_place : nullptr;
}

std::string Selection::describe() const {
  const auto origin = [](const abi::Products& p) { return p.blocking.tuned ? "tuned" : "default"; };
  std::string text = fmt::format("{}: {} {}", backend.library->name, name_of(*backend.kernels),
                                 type_name(signature.query_type));
  if (signature.cache_type != signature.query_type) {
    text += fmt::format(" with {} cache", type_name(signature.cache_type));
  }
  text +=
      head->dim == 0 ? ", general kernel" : ", specialised for head dimension " + shape_of(*head);
  text += fmt::format(", {} prefill schedule", origin(head->prefill));
  if (decode) text += fmt::format(", {} decode schedule", origin(*decode));
  return text;
}

const attnc_library& stock_library() { return attnc_stock_library; }

std::string describe(const attnc_library& library) {
  return fmt::format(
      "library: {} (kernel ABI {})\ntargets: {}\nhead dimensions: {}\ntypes: {}\ncache types: {}\n",
      library.name, library.abi_version, list_of(targets_of(library), name_of),
      list_of(heads_of(*library.targets), shape_of), types_in(library.types),
      types_in(library.cache_types));
}

}  // namespace attnc::runtime
