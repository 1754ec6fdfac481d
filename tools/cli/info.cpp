#include <fmt/format.h>

#include <memory>

#include "compiler/emit/cuda_library.h"
#include "runtime/cpu/dispatch.h"
#include "tools/cli/command.h"
#include "tools/cli/options.h"
#include "tools/measure/ceilings.h"
#include "tools/measure/gpu.h"
#include "tools/measure/loaded_library.h"

namespace attnc::tools {
namespace {

struct InfoFlags {
  bool ceilings = false;
  int threads = 0;
};

std::string list_gpus() {
  try {
    std::string list;
    for (const GpuFacts& gpu : probe_gpus())
      list += fmt::format("{}{} (sm_{})", list.empty() ? "" : ", ", gpu.name, gpu.capability);
    return list;
  } catch (const std::runtime_error&) {
    return "none";
  }
}

void info(const InfoFlags& a) {
  const compiler::CpuTarget chosen = running_target();
  std::string runnable;
  for (const compiler::CpuTarget& target : compiler::parse_targets({})) {
    if (abi::can_run(target.id)) runnable += fmt::format(" {}", target.name);
  }
  fmt::print("attnc: {}\nHalide: {}\nCPU: {}\nruns:{}\nchosen target: {}\nthreads: {}\n",
             attnc_version(), compiler::halide_version(), compiler::this_machine().name, runnable,
             chosen.name, a.threads);
  const std::string mlir = compiler::cuda::mlir_version();
  fmt::print("MLIR: {}\nGPU: {}\n{}", mlir.empty() ? "none, so no CUDA target" : mlir, list_gpus(),
             runtime::describe(LoadedLibrary().table()));
  if (!a.ceilings) return;
  fmt::print("peak GFLOP/s: {:.1f}\n", measure_peak(chosen.id, a.threads));
  for (const abi::Arithmetic arithmetic : abi::kArithmetics) {
    if (arithmetic == abi::Arithmetic::f32 || !compiler::provider_of(chosen.id, arithmetic))
      continue;
    fmt::print("peak Gop/s in {}: {:.1f}\n", name_of(arithmetic),
               measure_peak(chosen.id, a.threads, arithmetic));
  }
  fmt::print("streaming GB/s: {:.1f}\n", measure_bandwidth(chosen.id, a.threads));
}

}  // namespace

void add_info(CLI::App& app) {
  const auto a = std::make_shared<InfoFlags>();
  CLI::App& command =
      *app.add_subcommand("info", "Show the CPU, the GPUs, the stock kernels and the versions");
  command.add_flag("--ceilings", a->ceilings, "Also measure peak arithmetic and memory bandwidth");
  add_threads_option(command, a->threads);
  command.callback([a] { info(*a); });
}

}  // namespace attnc::tools
