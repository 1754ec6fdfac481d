#include <fmt/format.h>

#include <memory>
#include <nlohmann/json.hpp>

#include "tools/cli/command.h"
#include "tools/cli/options.h"
#include "tools/measure/ceilings.h"
#include "tools/measure/workload.h"

namespace attnc::tools {
namespace {

struct BenchFlags {
  std::string spec;
  std::vector<std::string> params, tunings;
  std::vector<Shape> shapes;
  int threads = 0;
  bool json = false;
};

/// Measures the peak of each arithmetic once.
class Peaks {
 public:
  explicit Peaks(int threads) : threads_(threads) {}

  double operator[](abi::Arithmetic arithmetic) {
    double& peak = known_[arithmetic];
    if (peak == 0) peak = measure_peak(running_target().id, threads_, arithmetic);
    return peak;
  }

 private:
  int threads_;
  abi::ByArithmetic<double> known_{};
};

nlohmann::ordered_json measure(const Shape& shape, const LoadedLibrary& library,
                               const ParamValues& params, int threads, Peaks& peaks) {
  constexpr double kSecondsPerSample = 0.02;
  const auto workload = Workload::make(shape, params);
  workload->check(library, threads);
  const Trial trial = workload->prepare(library, threads);
  const bool slow = time_calls(trial.run, kSecondsPerSample) > 0.2;
  std::vector<double> samples(slow ? 5 : 25);
  for (double& sample : samples) sample = time_calls(trial.run, kSecondsPerSample);
  const double seconds = median(samples);
  return {{"shape", shape.text()},
          {"threads", threads},
          {"median_ms", seconds * 1e3},
          {"min_ms", std::ranges::min(samples) * 1e3},
          {"gflops", workload->useful_flop(library.spec()) / seconds / 1e9},
          {"gb_per_s", workload->bytes() / seconds / 1e9},
          {"kernel", trial.kernel},
          {"peak_gflops", peaks[trial.arithmetic()]}};
}

LoadedLibrary library_for(const BenchFlags& a) {
  if (a.tunings.empty()) return LoadedLibrary::open(a.spec);
  const dsl::Spec spec = spec_or_plain(a.spec, a.shapes);
  return LoadedLibrary(
      spec, {.tuned = choose_schedules(read_tunings(a.tunings), spec, {running_target().id})});
}

void bench(const BenchFlags& a) {
  const LoadedLibrary library = library_for(a);
  const ParamValues params(library.table(), a.params);
  Peaks peaks(a.threads);
  if (!a.json) {
    fmt::print("{}, {} thread(s), peak {:.0f} GFLOP/s\n{:>10} {:>8} {:>8} {:>7}  shape\n",
               running_target().name, a.threads, peaks[abi::Arithmetic::f32], "median ms",
               "GFLOP/s", "of peak", "GB/s");
  }
  auto results = nlohmann::ordered_json::array();
  std::string kernel;
  for (const Shape& shape : a.shapes) {
    auto& result = results.emplace_back(measure(shape, library, params, a.threads, peaks));
    if (a.json) continue;
    if (result["kernel"] != kernel) {
      kernel = result["kernel"].get<std::string>();
      fmt::print("{}\n", kernel);
    }
    const double gflops = result["gflops"];
    fmt::print("{:10.4f} {:8.1f} {:7.0f}% {:7.1f}  {}\n", result["median_ms"].get<double>(), gflops,
               100 * gflops / result["peak_gflops"].get<double>(), result["gb_per_s"].get<double>(),
               shape.text());
  }
  if (a.json) fmt::print("{}\n", results.dump(2));
}

}  // namespace

void add_bench(CLI::App& app) {
  const auto a = std::make_shared<BenchFlags>();
  CLI::App& command =
      *app.add_subcommand("bench", "Check kernels against the reference, then time them");
  add_spec_options(command, a->spec, a->params);
  add_shape_option(command, a->shapes)->required();
  command.add_option("--tuning", a->tunings, "A file from `attnc tune`; may be repeated")
      ->allow_extra_args(false);
  add_threads_option(command, a->threads);
  command.add_flag("--json", a->json, "Print a list with an object for each shape");
  command.callback([a] { bench(*a); });
}

}  // namespace attnc::tools
