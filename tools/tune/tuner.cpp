#include "tools/tune/tuner.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <utility>

#include "compiler/schedule/tuning.h"
#include "runtime/call/arithmetic.h"

namespace attnc::tools {
namespace {

using compiler::Clock;
using namespace std::chrono_literals;

// Among so many candidates, some win by chance. So a challenger must win twice, and the final
// comparison with the default still decides.
constexpr size_t kSearchRounds = 11;
constexpr double kSearchGain = 1.005;
constexpr size_t kConfirmRounds = 41;
constexpr double kConfirmGain = 1.01;

compiler::KernelId tensor_core_kernel(const Shape& shape, dsl::HeadShape head, abi::Target target) {
  namespace cuda = compiler::cuda;
  if (shape.d_model != 0 || shape.cache_dtype != shape.dtype ||
      !cuda::suits_tensor_cores(shape.dtype) || !cuda::suits_tensor_cores(head)) {
    throw std::runtime_error(
        fmt::format("{} does not run on tensor cores, whose schedules are all "
                    "that can be tuned on CUDA; they take f16 or bf16 attention, with "
                    "dimensions that are multiples of 16 up to 256",
                    shape.text()));
  }
  const bool few_rows = shape.q_length * (shape.heads / shape.kv_heads) <=
                        int64_t{abi::cuda::kDecodeTiles} * cuda::default_decode(head).rows;
  if (few_rows || shape.page_size != 0 || !cuda::suits_warp_groups(head))
    target = compiler::provider_of_warp_kernels(target);
  return few_rows ? compiler::KernelId{target, compiler::Stage::decode, head, shape.dtype}
                  : compiler::KernelId{target, compiler::Stage::prefill, head};
}

/// The kernel of this stage that the runtime would choose for the shape.
compiler::KernelId fastest(const dsl::Spec& spec, const Shape& shape, compiler::KernelId kernel) {
  for (const abi::Arithmetic arithmetic : runtime::at_least_as_exact(shape.permitted())) {
    compiler::KernelId wanted = kernel;
    wanted.arithmetic = arithmetic;
    if (wanted.stage == compiler::Stage::projection && arithmetic != abi::Arithmetic::f32)
      wanted.type = dsl::DType::bf16;
    const bool permitted = shape.arithmetic || !is_integer(arithmetic);
    const auto offered = compiler::kernel_on(kernel.target, wanted);
    if (permitted && offered && spec.wants(arithmetic)) return *offered;
  }
  return kernel;
}

compiler::KernelId kernel_for(const dsl::Spec& spec, const Shape& shape, abi::Target target) {
  const dsl::HeadShape exact = {static_cast<int>(shape.dim), static_cast<int>(shape.value_dim)};
  const dsl::HeadShape head =
      std::ranges::binary_search(spec.heads, exact) ? exact : dsl::HeadShape{};
  const auto require = [&](const auto& list, const auto& item, std::string_view key) {
    if (std::ranges::binary_search(list, item)) return;
    throw std::runtime_error(
        fmt::format("spec '{}' has no kernel for {}; add to its {}", spec.name, shape.text(), key));
  };
  require(spec.heads, head, "head_dim");
  require(spec.dtypes, shape.dtype, "dtype");
  require(spec.cache_dtypes, shape.cache_dtype, "cache_dtype");
  if (shape.backward) {
    if (compiler::is_cuda(target))
      throw std::runtime_error("the backward pass has no schedule to tune on CUDA");
    if (spec.backward) return fastest(spec, shape, {target, compiler::Stage::backward, head});
    throw std::runtime_error(
        fmt::format("spec '{}' has no backward pass; add 'backward = true'", spec.name));
  }
  if (compiler::is_cuda(target)) return tensor_core_kernel(shape, head, target);
  if (shape.d_model != 0)
    return fastest(spec, shape, {target, compiler::Stage::projection, {}, shape.dtype});

  if (shape.rows_together() > abi::kFewRows)
    return fastest(spec, shape, {target, compiler::Stage::prefill, head});
  compiler::KernelId decode =
      fastest(spec, shape, {target, compiler::Stage::decode, exact, shape.cache_dtype});
  if (!is_integer(decode.arithmetic)) decode.head = head;
  return decode;
}

/// Returns the spec without the dimensions, types and arithmetics that are not tuned.
dsl::Spec narrowed(dsl::Spec spec, const Assignment& assignment) {
  const dsl::Spec used = spec_for(assignment.shapes);
  spec.arithmetics = {assignment.kernel.arithmetic};
  if (std::ranges::includes(spec.heads, used.heads)) spec.heads = used.heads;
  spec.dtypes = used.dtypes;
  spec.cache_dtypes = used.cache_dtypes;
  spec.backward = used.backward;
  return spec;
}

std::string key_of(const Tuner::Settings& settings, const Assignment& a) {
  std::string key = fmt::format("{} {} {} {} {} from {} on {} threads:", attnc_version(),
                                settings.machine, compiler::spec_hash(settings.spec),
                                a.kernel.text(), settings.scope.exhaustive ? "all" : "near",
                                compiler::text_of(a.start), settings.threads);
  for (const Shape& shape : a.shapes) key += " " + shape.text();
  for (const std::string& param : settings.params) key += " " + param;
  for (const std::string& knob : settings.scope.held) key += " hold " + knob;
  std::ranges::replace_if(key, [](char c) { return c == '\t' || c == '\n'; }, ' ');
  return key;
}

}  // namespace

std::vector<Assignment> assign(const dsl::Spec& spec, const std::vector<Shape>& shapes,
                               abi::Target target) {
  std::vector<Assignment> assignments;
  for (const Shape& shape : shapes) {
    const compiler::KernelId kernel = kernel_for(spec, shape, target);
    auto found = std::ranges::find(assignments, kernel, &Assignment::kernel);
    if (found == assignments.end())
      found = assignments.insert(found, {kernel, {}, compiler::default_schedule(kernel)});
    found->shapes.push_back(shape);
  }
  return assignments;
}

Tuner::Tuner(const Settings& settings, Assignment assignment, Journal& journal)
    : settings_(settings),
      assignment_(std::move(assignment)),
      journal_(journal),
      journal_key_(key_of(settings, assignment_)),
      search_(assignment_.kernel, assignment_.start, compiler::this_machine(), settings.scope),
      spec_(narrowed(settings.spec, assignment_)),
      default_(load(compiler::default_schedule(assignment_.kernel))),
      params_(default_.table(), settings.params) {
  for (const Shape& shape : assignment_.shapes)
    workloads_.push_back(Workload::make(shape, params_));
}

LoadedLibrary Tuner::load(const Schedule& schedule, std::optional<Clock::time_point> deadline) {
  const compiler::KernelId& kernel = assignment_.kernel;
  const std::string changes = compiler::text_of(schedule, compiler::default_schedule(kernel));
  compiler::GenerateOptions options;
  if (!changes.empty()) options.tuned = {{kernel, schedule}};
  if (options.cache.empty()) options.cache = objects_.path();
  if (compiler::is_cuda(kernel.target)) {
    options.cuda_targets = {kernel.target};
  } else {
    options.targets = {compiler::target_of(kernel.target)};
  }
  return loaded_.try_emplace(changes, spec_, options, deadline).first->second;
}

Tuned Tuner::run(Clock::time_point deadline) {
  const bool finished = resume();
  const Clock::time_point start = Clock::now();
  const Verdict baseline = duel(1, deadline).run(default_, default_);
  one_duel_ = Clock::now() - start;
  for (const auto& [a, b] : baseline.medians) {
    one_round_ += std::chrono::round<Clock::duration>(
        std::max<std::chrono::duration<double>>((a + b) * 1s, 20ms));
  }

  if (!finished) {
    const Clock::duration for_confirming =
        one_duel_ + (static_cast<int>(kConfirmRounds) * one_round_);
    search_until(deadline - std::min(for_confirming, (deadline - Clock::now()) / 3));
    journal_.append({journal_key_, "", "finished"});
  }
  return confirm(deadline, baseline);
}

bool Tuner::resume() {
  bool finished = false;
  for (const auto& [search, text, outcome] : journal_.claim(journal_key_)) {
    finished = outcome == "finished";
    try {
      const Schedule schedule = compiler::with_knobs(assignment_.start, text);
      if (!compiler::fault_of(assignment_.kernel, schedule))
        search_.record(schedule, outcome == "won");
    } catch (const std::invalid_argument&) {
      continue;  // A damaged record only means that its trial runs again.
    }
  }
  const size_t tried = search_.tried();
  settings_.on_progress(tried, tried == 0 ? "" : fmt::format("resuming after {} schedules", tried));
  return finished;
}

void Tuner::search_until(Clock::time_point end) {
  std::optional<Schedule> candidate = assignment_.incumbent;
  if (!candidate || search_.has_tried(*candidate)) candidate = search_.next();
  for (; candidate && Clock::now() + one_duel_ < end; candidate = search_.next())
    attempt(*candidate, end);
}

void Tuner::attempt(const Schedule& candidate, Clock::time_point end) {
  std::string outcome = "lost";
  std::string news;
  try {
    const LoadedLibrary champion = load(search_.best(), end);
    const LoadedLibrary challenger = load(candidate, std::min(end, Clock::now() + 60s));
    Duel match = duel(kSearchRounds, end - one_round_);
    // The limit is generous, because the champion may be a start that is far slower than the
    // default.
    match.deadline =
        std::min(end, Clock::now() + 5s +
                          (20 * (one_duel_ + (static_cast<int>(kSearchRounds) * one_round_))));
    Ratios ratios = match.run(champion, challenger).ratios;
    if (ratios.is_clearly_above(kSearchGain)) ratios = match.run(champion, challenger).ratios;
    if (ratios.is_clearly_above(kSearchGain)) {
      outcome = "won";
      news = fmt::format("{} is {:.1f}% faster", compiler::text_of(candidate, search_.best()),
                         100 * (ratios.median() - 1));
    }
  } catch (const std::runtime_error& error) {
    if (Clock::now() + 1ms >= end)
      return;  // The budget ran out, which is not the candidate's fault.
    outcome = "failed";
    news =
        fmt::format("dropped {}: {}", compiler::text_of(candidate, search_.best()), error.what());
  }
  settings_.on_progress(search_.tried() + 1, news);
  search_.record(candidate, outcome == "won");
  journal_.append({journal_key_, compiler::text_of(candidate), outcome});
}

Tuned Tuner::confirm(Clock::time_point deadline, const Verdict& baseline) {
  const Schedule standard = compiler::default_schedule(assignment_.kernel);
  const bool differs = compiler::text_of(search_.best()) != compiler::text_of(standard);
  Verdict verdict = baseline;
  if (differs || Clock::now() + one_duel_ < deadline) {
    verdict = duel(differs ? kConfirmRounds : 5, deadline - (2 * one_round_))
                  .run(default_, load(search_.best()));
  }
  const bool wins = differs && verdict.ratios.is_clearly_above(kConfirmGain);
  Tuned tuned = {wins ? search_.best() : standard, wins ? verdict.ratios.median() : 1,
                 search_.tried()};
  const std::optional<Schedule>& saved = assignment_.incumbent;
  const bool undecided =
      differs && verdict.ratios.rounds() < kSearchRounds && !verdict.ratios.is_hopeless();
  tuned.replaces_saved = !saved || (search_.has_tried(*saved) && (wins || !undecided));
  for (size_t i = 0; i < workloads_.size(); ++i) {
    const auto [before, after] = verdict.medians[i];
    tuned.timings.push_back({assignment_.shapes[i], before, wins ? after : before,
                             workloads_[i]->useful_flop(settings_.spec), workloads_[i]->bytes()});
  }
  return tuned;
}

Duel Tuner::duel(size_t rounds, Clock::time_point end) const {
  Duel duel = {.threads = settings_.threads, .rounds = rounds, .last_round_by = end};
  for (const auto& workload : workloads_) duel.workloads.push_back(workload.get());
  return duel;
}

}  // namespace attnc::tools
