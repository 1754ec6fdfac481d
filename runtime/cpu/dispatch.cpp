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
    const auto best = std::ranges::find_if(all.rbegin(), all.rend(),
                                           [](const auto& t) { return can_run(t.target); });
    if (best != all.rend()) return *best;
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
}

Selection::Selection(const Backend& backend, const Signature& signature)
    : backend(backend),
      signature(signature),
      head(backend.kernels->heads + choose_head(*backend.library, signature)) {
  require_cache_type(*backend.library, signature.cache_type);
  const abi::Products& in_place = head->decode.at(kernel_type(signature.cache_type));
  decode = in_place.score ? &in_place : nullptr;
}

Selection Selection::for_backward() const {
  if (!head->backward.score) {
    unsupported(
        "library '{}' was generated without a backward pass; add 'backward = true' to its spec, or "
        "generate it with --backward",
        backend.library->name);
  }
  Selection selection = *this;
  selection.backward = &head->backward;
  return selection;
}

std::string Selection::describe() const {
  const auto origin = [](const auto& p) { return p.blocking.tuned ? "tuned" : "default"; };
  std::string text = fmt::format(
      "{}: {} {}, {} prefill schedule", backend.library->name, name_of(*backend.kernels),
      runtime::describe(*backend.library, signature), origin(head->prefill));
  if (decode) text += fmt::format(", {} decode schedule", origin(*decode));
  if (head->backward.score) text += fmt::format(", {} backward schedule", origin(head->backward));
  return text;
}

Selection checked_selection(const Backend& backend, const Problem& problem) {
  require_type(*backend.library, problem.signature.query_type);
  refuse_stream(problem.args.stream);
  const Selection selection(backend, problem.signature);
  problem.check_contents(*backend.library);
  return selection;
}

}  // namespace attnc::runtime
