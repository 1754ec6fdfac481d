#include "runtime/cpu/dispatch.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <string_view>

#include "runtime/base/error.h"
#include "runtime/base/structs.h"
#include "runtime/base/tensor.h"
#include "runtime/call/target.h"
#include "runtime/threads/cores.h"

namespace attnc::runtime {
namespace {

std::string_view name_of(const abi::TargetKernels& kernels) { return abi::name_of(kernels.target); }

const abi::TargetKernels& choose_target(const attnc_library& library, const char* forced) {
  if (!forced) forced = std::getenv("ATTNC_TARGET");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view wanted = forced ? forced : "";
  const std::span all(library.targets, library.target_count);
  if (wanted.empty()) {
    for (const auto is_good : {abi::suits_this_cpu, abi::can_run}) {
      const auto best =
          std::ranges::find_if(all.rbegin(), all.rend(), is_good, &abi::TargetKernels::target);
      if (best != all.rend()) return *best;
    }
    unsupported(
        "this CPU runs none of the targets of library '{}' ({}); generate it with --target host",
        library.name, list_targets(library));
  }
  if (names_cuda(forced)) {
    unsupported(
        "ATTNC_TARGET is '{}', but it only chooses among CPU targets; CUDA takes other "
        "pointers, so each call asks for it",
        wanted);
  }
  const auto named = std::ranges::find(all, wanted, name_of);
  if (named == all.end()) {
    unsupported(
        "target '{}' was asked for, by ATTNC_TARGET or the options, but library '{}' has {}",
        wanted, library.name, list_targets(library));
  }
  if (!can_run(named->target))
    unsupported("target '{}' was asked for, but this CPU cannot run it", wanted);
  return *named;
}

/// Of those kernels that were generated. The last resort is f32's.
template <class Products>
const Products& fastest(const abi::ByArithmetic<Products>& all, Arithmetic permitted) {
  for (const Arithmetic arithmetic : at_least_as_exact(permitted)) {
    if (all[arithmetic].score) return all[arithmetic];
  }
  return all[Arithmetic::f32];
}

}  // namespace

int64_t checked_threads(int64_t threads) {
  require(threads >= 0 && threads <= Executor::kMaxThreads,
          "threads is {}; it must be from 1 to {}, or 0 for the default", threads,
          Executor::kMaxThreads);
  return threads > 0 ? threads : available_cores();
}

Backend::Backend(const attnc_options* options) {
  const attnc_options given = checked_options(options);
  library = &checked_library(given);
  kernels = &choose_target(*library, given.target);
  executor = {checked_threads(given.threads), given.executor, given.interrupt};
  arithmetic = checked_arithmetic(given);
}

Arithmetic Backend::permitted(bool all_bf16) const {
  const bool has_bf16 = kernels->steps.softmax[Arithmetic::bf16] != nullptr;
  return arithmetic.value_or(all_bf16 && has_bf16 ? Arithmetic::bf16 : Arithmetic::f32);
}

Selection::Selection(const Backend& backend, const Signature& signature)
    : backend(backend),
      signature(signature),
      head(backend.kernels->heads + choose_head(*backend.library, signature)) {
  require_cache_type(*backend.library, signature.cache_type);
  require_cache_type(*backend.library, signature.value_type);
  choose(backend.permitted(signature.query_type == ATTNC_BF16 &&
                           signature.cache_type == ATTNC_BF16 &&
                           signature.value_type == ATTNC_BF16));
}

void Selection::choose(Arithmetic arithmetic) {
  permitted = arithmetic;
  prefill = &fastest(head->prefill, permitted);
  decode = &decode_on(signature.cache_type);
  decode_values = &decode_on(signature.value_type);
}

const abi::Products& Selection::decode_on(attnc_dtype cache_type) const {
  const abi::Type type = kernel_type(cache_type);
  const bool whole_blocks =
      signature.dim % abi::kBlock == 0 && signature.value_dim % abi::kBlock == 0;
  for (const Arithmetic each : at_least_as_exact(permitted)) {
    const abi::Products& products = backend.kernels->integer_decode[each].at(type);
    if (products.score && whole_blocks) return products;
  }
  if (!head->decode.at(type).score) {
    unsupported(
        "library '{}' has no {} kernels for dimensions {} and {}, which are not whole blocks",
        backend.library->name, type_name(cache_type), signature.dim, signature.value_dim);
  }
  return head->decode.at(type);
}

// Decode's schedule is tuned for a few rows of one key head, and other calls adjust its block.
abi::Blocking Selection::blocking_of(const abi::Products& products, const Problem& problem,
                                     const Sequence& s) const {
  constexpr int32_t kLightKeys = 128;
  constexpr int64_t kLightBlockBytes = 80 << 10;
  constexpr uint64_t kLeastStripedKeys = 64;
  abi::Blocking blocking = products.blocking;
  if (&products != decode || problem.has_indices()) return blocking;
  int32_t& keys = blocking.key_block;
  const int64_t key_bytes = bytes_in(kernel_type(signature.cache_type), signature.dim) +
                            bytes_in(kernel_type(signature.value_type), signature.value_dim);
  // One row has too little arithmetic to hide the work between kernels.
  const bool is_light = problem.rows_together(s.q_length) == 1;
  while (is_light && 2 * keys <= kLightKeys && 2 * key_bytes * keys <= kLightBlockBytes) keys *= 2;
  // A stripe may take every head. The layout must not change the bits, so this holds for all.
  const uint64_t fitting =
      kMaxStripeBytes / (key_bytes * std::max<int64_t>(problem.extents.kv_heads, 1));
  keys = std::min(keys, i32(std::bit_floor(std::max(fitting, kLeastStripedKeys))));
  // Each block costs omission a choice.
  if (problem.omits_values(s)) keys = abi::kMaxKeyBlock;
  return blocking;
}

Selection Selection::in(Arithmetic arithmetic) const {
  Selection selection = *this;
  selection.choose(arithmetic);
  return selection;
}

Selection Selection::for_backward() const {
  if (!head->backward[Arithmetic::f32].score) refuse_backward(*backend.library);
  Selection selection = *this;
  selection.backward = &fastest(head->backward, permitted);
  return selection;
}

// Decode leaves no lane idle, so it keeps its few rows unless there are hardly more keys. The
// fewest rows do not repay transposing a whole vector of them.
const abi::Products& Selection::for_shape(int64_t rows, int64_t keys) const {
  constexpr int64_t kLeastShortRows = 4;
  const abi::Blocking& end = prefill->blocking;
  const bool is_short =
      rows > abi::kFewRows
          ? keys <= end.short_keys || rows <= end.short_rows
          : rows >= kLeastShortRows && keys <= std::min<int64_t>(end.short_keys, 2 * rows);
  return is_short ? backend.kernels->short_products : for_rows(rows);
}

std::string Selection::describe(const abi::Products& chosen) const {
  const auto origin = [](const auto& p) { return p.blocking.tuned ? "tuned" : "default"; };
  std::string text = fmt::format("{}: {} {}, {} prefill schedule", backend.library->name,
                                 name_of(*backend.kernels),
                                 runtime::describe(*backend.library, signature), origin(*prefill));
  text += fmt::format(", {} decode schedule", origin(*decode));
  const abi::Backward& gradient = fastest(head->backward, permitted);
  if (gradient.score) text += fmt::format(", {} backward schedule", origin(gradient));
  return text + fmt::format(", arithmetic={}", name_of(chosen.arithmetic));
}

Selection checked_selection(const Backend& backend, const Problem& problem) {
  require_type(*backend.library, problem.signature.query_type);
  refuse_stream(problem.args.stream);
  const Selection selection(backend, problem.signature);
  problem.check_contents(*backend.library);
  return selection;
}

}  // namespace attnc::runtime
