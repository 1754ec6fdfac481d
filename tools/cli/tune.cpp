#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <csignal>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>

#include "compiler/base/files.h"
#include "tools/cli/command.h"
#include "tools/cli/model.h"
#include "tools/cli/options.h"
#include "tools/cli/values.h"
#include "tools/measure/ceilings.h"
#include "tools/measure/gpu.h"
#include "tools/tune/tuner.h"

namespace attnc::tools {
namespace {

using compiler::Clock;
using namespace std::chrono_literals;

struct TuneFlags {
  std::string spec, model, output, start;
  std::vector<std::string> params;
  std::vector<Shape> shapes;
  int64_t tokens = 2048;
  double budget = 60;
  int threads = 0;
  bool cuda = false;
  std::string gpu_target;
  Search::Scope scope;
};

volatile std::sig_atomic_t interrupted = 0;

/// The first signal unwinds the stack, so that temporary files go. A second ends the process.
void stop_gently_on_signals() {
  struct sigaction action = {};
  action.sa_handler = [](int) { interrupted = 1; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

/// One line that is redrawn on a terminal. A log gets the news, and a line now and then.
class Progress {
 public:
  explicit Progress(Clock::time_point end) : end_(end) {}

  void show(const std::string& kernel, size_t tried, const std::string& news) {
    const Clock::time_point now = Clock::now();
    if (!terminal_ && news.empty() && now < shown_ + 5s) return;
    shown_ = now;
    clear();
    fmt::print(stderr, "[{:3} s left] {}: {} tried{}{}{}", std::max(end_ - now, {}) / 1s, kernel,
               tried, news.empty() ? "" : "; ", news, terminal_ && news.empty() ? "" : "\n");
  }
  void clear() const {
    if (terminal_) fmt::print(stderr, "\r\033[K");
  }

 private:
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  Clock::time_point end_, shown_;
};

/// What is tuned for.
struct Subject {
  abi::Target target;
  std::string machine;
};

Subject subject_of(const TuneFlags& a) {
  if (!a.cuda) return {running_target().id, compiler::this_machine().name};
  const GpuFacts gpu = probe_gpus().front();
  if (a.gpu_target.empty())
    return {gpu.capability >= abi::capability_of(abi::Target::sm_90) ? abi::Target::sm_90
                                                                     : abi::Target::sm_80,
            gpu.name};
  std::vector names = {a.gpu_target};
  return {compiler::take_cuda_targets(names).front(), gpu.name};
}

compiler::Schedules saved_schedules(const TuneFlags& a, const dsl::Spec& spec,
                                    const Subject& subject) {
  if (!std::filesystem::exists(a.output) || std::filesystem::is_other(a.output)) return {};
  return choose_tuning(compiler::read_tuning(a.output), spec, {subject.target}, subject.machine)
      .schedules;
}

std::vector<Assignment> assignments_of(const TuneFlags& a, const dsl::Spec& spec,
                                       const Subject& subject) {
  std::vector<Assignment> assignments = assign(spec, a.shapes, subject.target);
  // Read now, so that a malformed file is found before the budget is spent.
  const compiler::Schedules known = saved_schedules(a, spec, subject);
  for (Assignment& each : assignments) {
    if (known.contains(each.kernel)) each.incumbent = known.at(each.kernel);
    try {
      each.start = compiler::with_knobs(each.start, a.start);
    } catch (const std::invalid_argument& error) {
      throw CLI::ValidationError("--start", error.what());
    }
    if (const auto fault = compiler::fault_of(each.kernel, each.start))
      throw CLI::ValidationError("--start", *fault);
  }
  for (const std::string& name : a.scope.held) {
    const auto has_it = [&](Assignment& each) {
      return std::ranges::count(compiler::knobs_of(each.start), name, &compiler::Knob::name) > 0;
    };
    if (std::ranges::none_of(assignments, has_it))
      throw CLI::ValidationError("--hold",
                                 fmt::format("no kernel of these shapes has the knob '{}'", name));
  }
  return assignments;
}

std::string measurement_of(const Tuned& tuned, int threads) {
  const auto rounded = [](double x) { return std::stod(fmt::format("{:.4g}", x)); };
  nlohmann::ordered_json json = {
      {"gain", rounded(tuned.gain)}, {"threads", threads}, {"tried", tuned.tried}};
  for (const Tuned::Timing& t : tuned.timings) {
    json["shapes"].push_back({{"shape", t.shape.text()},
                              {"default_ms", rounded(t.default_seconds * 1e3)},
                              {"best_ms", rounded(t.best_seconds * 1e3)}});
  }
  return json.dump();
}

/// `peak` is in GFLOP/s. A GPU's is not measured, so its rows give TFLOP/s instead.
std::string rows_of(const compiler::KernelId& kernel, const Tuned& tuned,
                    std::optional<double> peak) {
  const std::string changes = compiler::text_of(tuned.schedule, compiler::default_schedule(kernel));
  std::string rows = fmt::format("{}, {} tried: {}\n", kernel.text(), tuned.tried,
                                 changes.empty() ? "the default stays" : changes);
  if (!tuned.replaces_saved)
    rows = kernel.text() + ": too little time to judge the saved schedule, so it stays\n";
  for (const Tuned::Timing& t : tuned.timings) {
    const double rate = t.flop / t.best_seconds / 1e9;
    rows += fmt::format(
        "{:10.4f} {:10.4f} {:6.2f}x {:>8} {:7.1f}  {}\n", t.default_seconds * 1e3,
        t.best_seconds * 1e3, t.default_seconds / t.best_seconds,
        peak ? fmt::format("{:.0f}%", 100 * rate / *peak) : fmt::format("{:.1f}", rate / 1e3),
        t.bytes / t.best_seconds / 1e9, t.shape.text());
  }
  return rows;
}

/// This reads the file again, so it says what `generate` will find there.
void report_coverage(const TuneFlags& a, const dsl::Spec& spec, const Subject& subject,
                     const std::vector<Assignment>& assignments) {
  const compiler::Schedules known = saved_schedules(a, spec, subject);
  std::string lines;
  size_t covered = 0;
  for (const Assignment& each : assignments) {
    const bool found = known.contains(each.kernel);
    covered += found ? each.shapes.size() : 0;
    for (const Shape& shape : each.shapes)
      lines += fmt::format("  {:<11}  {}  {}\n", found ? "covered" : "not covered", shape.text(),
                           each.kernel.text());
  }
  fmt::print("\n{} covers {} of the {} shapes of {}:\n{}", a.output, covered, a.shapes.size(),
             a.model, lines);
}

void tune_all(const TuneFlags& a) {
  const Clock::time_point end = Clock::now() + std::chrono::round<Clock::duration>(a.budget * 1s);
  // A Draft would check only once the budget is spent, and the journal is appended to without one.
  const std::string journal_path = a.output + ".journal";
  for (const std::string& path : {a.output, journal_path}) compiler::require_replaceable(path);
  const Subject subject = subject_of(a);
  Tuner::Settings settings = {spec_or_plain(a.spec, a.shapes), a.params, a.threads, a.scope,
                              subject.machine};
  const std::vector<Assignment> assignments = assignments_of(a, settings.spec, subject);
  Journal journal(journal_path);

  Progress progress(end);
  std::string table = fmt::format("{:>10} {:>10} {:>7} {:>8} {:>7}  shape\n", "default ms",
                                  "best ms", "gain", a.cuda ? "TFLOP/s" : "of peak", "GB/s");
  auto left = std::ssize(assignments);
  for (const Assignment& each : assignments) {
    settings.on_progress = [&](size_t tried, const std::string& news) {
      if (interrupted != 0 || compiler::DeferredSignals::pending())
        throw std::runtime_error("interrupted");
      progress.show(each.kernel.text(), tried, news);
    };
    const auto peak =
        a.cuda ? std::nullopt
               : std::optional(measure_peak(subject.target, a.threads, each.kernel.arithmetic));
    const Clock::time_point deadline = Clock::now() + ((end - Clock::now()) / left--);
    const Tuned tuned = Tuner(settings, each, journal).run(deadline);
    if (tuned.replaces_saved)
      compiler::merge_into(a.output,
                           {subject.machine, settings.spec.name, compiler::spec_hash(settings.spec),
                            each.kernel, tuned.schedule, measurement_of(tuned, a.threads)});
    table += rows_of(each.kernel, tuned, peak);
  }
  journal.close();
  progress.clear();
  fmt::print("{}", table);
  if (!a.model.empty()) report_coverage(a, settings.spec, subject, assignments);
}

void tune(TuneFlags a) {
  if (!a.model.empty()) {
    for (const Shape& shape : shapes_of_model(a.model, a.tokens)) a.shapes.push_back(shape);
  }
  if (a.shapes.empty()) throw CLI::RequiredError("--shape, or --model,");
  stop_gently_on_signals();
  try {
    tune_all(a);
  } catch (const std::runtime_error&) {
    // Ctrl-C also reaches the linker, so it may surface as any failure.
    if (interrupted == 0) throw;
    throw std::runtime_error("interrupted; run the same command to resume");
  }
}

}  // namespace

void add_tune(CLI::App& app) {
  const auto a = std::make_shared<TuneFlags>();
  CLI::App& command =
      *app.add_subcommand("tune", "Search for the fastest schedules on this CPU or GPU");
  add_spec_options(command, a->spec, a->params);
  add_shape_option(command, a->shapes);
  auto* model =
      command.add_option("--model", a->model, "Take shapes from a folder with config.json");
  command.add_option("--tokens", a->tokens, "The length of that model's prompt; by default, 2048")
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 20))
      ->needs(model);
  command.add_option("-o,--output", a->output, "The tuning file to make, or to merge into")
      ->required();
  const std::map<std::string, double> units = {
      {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"min", 60}, {"h", 3600}};
  command
      .add_option("--budget", a->budget, "How long to take in all, such as 60s (the default) or 5m")
      ->check(CLI::Range(1e-3, 1e6).description(""))
      ->transform(CLI::AsNumberWithUnit(units).description(""))
      ->type_name("TIME");
  add_threads_option(command, a->threads);
  command.add_flag("--cuda", a->cuda, "Tune the tensor-core kernels, on the first visible GPU")
      ->excludes(model);
  command
      .add_option("--target", a->gpu_target, "With --cuda, another target than the GPU's default")
      ->check(CLI::IsMember({"sm_80", "sm_90", "sm_90a"}))
      ->needs("--cuda");
  command.add_option("--start", a->start, "Search from the default with these changes: NAME=N,...")
      ->type_name(kMayBeEmpty);
  command.add_option("--hold", a->scope.held, "Knobs that keep their starting value: NAME,...")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_flag("--exhaustive", a->scope.exhaustive,
                   "Try every promising schedule, as far as the budget allows");
  command.callback([a] { tune(*a); });
}

}  // namespace attnc::tools
