#include "compiler/emit/generate.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "compiler/emit/header.h"
#include "dsl/language/identifier.h"
#include "tools/cli/command.h"
#include "tools/cli/values.h"
#include "tools/formats/depfile.h"

namespace attnc::tools {
namespace {

namespace fs = std::filesystem;

struct GenerateFlags {
  std::string spec, model, name, directory, depfile, depfile_for = "make";
  std::vector<int> head_dims, value_dims;
  std::vector<std::string> dtypes, cache_dtypes, arithmetics, targets, emit, tunings;
  bool backward = false, shared = false, no_cubins = false, this_machine_only = false,
       progress = false;
};

/// Their text was checked as it was parsed, so the flags can be written out as a spec.
dsl::Spec spec_from_flags(const GenerateFlags& a) {
  std::string text =
      fmt::format("name = '{}'\nhead_dim = [{}]\n", a.name, fmt::join(a.head_dims, ","));
  if (!a.value_dims.empty())
    text += fmt::format("value_dim = [{}]\n", fmt::join(a.value_dims, ","));
  if (!a.dtypes.empty()) text += fmt::format("dtype = ['{}']\n", fmt::join(a.dtypes, "','"));
  if (!a.cache_dtypes.empty()) {
    text += fmt::format("cache_dtype = ['{}']\n", fmt::join(a.cache_dtypes, "','"));
  }
  if (!a.arithmetics.empty())
    text += fmt::format("arithmetic = ['{}']\n", fmt::join(a.arithmetics, "','"));
  if (a.backward) text += "backward = true\n";
  try {
    return dsl::parse_spec({"", text});
  } catch (const dsl::SourceError& error) {
    const std::string_view message = error.what();
    const size_t start = message.find("error: ") + std::string_view("error: ").size();
    throw CLI::ValidationError(std::string(message.substr(start, message.find('\n') - start)));
  }
}

std::string depfile_text(const GenerateFlags& a, const dsl::Spec& spec) {
  std::vector<std::string> inputs = a.tunings;
  if (!a.spec.empty()) inputs.insert(inputs.begin(), a.spec);
  if (!a.model.empty()) inputs.insert(inputs.begin(), fs::path(a.model) / "config.json");
  try {
    return depfile_rule(fs::path(a.directory) / ("lib" + spec.name + ".a"), inputs,
                        a.depfile_for == "ninja" ? DepfileReader::ninja : DepfileReader::make);
  } catch (const std::invalid_argument& error) {
    throw CLI::ValidationError("--depfile", error.what());
  }
}

GenerateFlags with_needs(GenerateFlags a, const ModelNeeds& needs) {
  if (a.name.empty()) a.name = needs.name;
  a.head_dims = needs.head_dims;
  a.value_dims = needs.value_dims;
  for (const std::string& type : needs.dtypes) {
    if (std::ranges::count(a.dtypes, type) == 0) a.dtypes.push_back(type);
  }
  return a;
}

/// Prints a line every few seconds, which suits a build's log as well as a terminal.
void show_progress(size_t done, size_t total) {
  static auto shown = std::chrono::steady_clock::now();
  const auto now = std::chrono::steady_clock::now();
  if (done < total && now < shown + std::chrono::seconds(5)) return;
  shown = now;
  fmt::print(stderr, "Compiled {} of {} objects\n", done, total);
}

void generate(const GenerateFlags& a) {
  if (a.spec.empty() && a.name.empty())
    throw CLI::RequiredError("A SPEC, or --name with --head-dim, or --model,");
  if (a.spec.empty() && a.head_dims.empty()) throw CLI::RequiresError("--name", "--head-dim");
  compiler::GenerateOptions options = {
      .emit_stmt = std::ranges::count(a.emit, "stmt") > 0,
      .emit_assembly = std::ranges::count(a.emit, "asm") > 0,
      .emit_mlir = std::ranges::count(a.emit, "mlir") > 0,
      .emit_ptx = std::ranges::count(a.emit, "ptx") > 0,
      .cubins = !a.no_cubins,
      .shared = a.shared,
      .on_progress = a.progress ? show_progress : nullptr,
  };
  try {
    std::vector<std::string> names = a.targets;
    options.cuda_targets = compiler::take_cuda_targets(names);
    if (!names.empty() || a.targets.empty())
      options.targets = compiler::with_providers(compiler::parse_targets(names));
  } catch (const std::invalid_argument& error) {
    throw CLI::ValidationError("--target", error.what());
  }
  if (options.cuda_targets.empty() && (options.emit_mlir || options.emit_ptx))
    throw CLI::ValidationError("--emit", "mlir and ptx need a CUDA target, such as --target sm_80");
  const dsl::Spec spec =
      a.spec.empty() ? spec_from_flags(a) : dsl::parse_spec(dsl::Source::read(a.spec));
  std::vector<compiler::TuningEntry> entries = read_tunings(a.tunings);
  std::vector<abi::Target> targets = options.cuda_targets;
  for (const abi::Target target : options.cuda_targets)
    targets.push_back(compiler::provider_of_warp_kernels(target));
  for (const compiler::CpuTarget& target : options.targets) targets.push_back(target.id);
  if (a.this_machine_only) {
    std::erase_if(entries, [&, here = compiler::this_machine().name](const auto& e) {
      return std::ranges::count(targets, e.kernel.target) == 0 ||
             (e.machine != here && !compiler::is_cuda(e.kernel.target));
    });
  }
  options.tuned = choose_schedules(entries, spec, targets);
  if (!a.depfile.empty()) options.other_files[a.depfile] = depfile_text(a, spec);
  compiler::generate(spec, options, a.directory);
  // A shared library is loaded by its path, as attnc.compile does, so its name hides nothing.
  if (const auto clash = compiler::name_clash(spec); clash && !a.shared)
    fmt::print(stderr, "attnc: warning: {}\n", *clash);
}

std::string name_fault(const std::string& name) { return dsl::identifier_fault(name).value_or(""); }

std::string dtype_fault(const std::string& name) {
  return dsl::parse_dtype(name) ? "" : fmt::format("'{}' is not a type", name);
}

}  // namespace

void add_generate(CLI::App& app, decltype(&needs_of_model) read_model) {
  const auto a = std::make_shared<GenerateFlags>();
  CLI::App& command =
      *app.add_subcommand("generate", "Compile kernels into a header and a static library");
  command.footer(
      "Examples:\n"
      "  attnc generate local.toml -o out\n"
      "  attnc generate --model SmolLM2-135M -o out         # just what that folder's layers need\n"
      "  attnc generate --name demo --head-dim 72 -o out    # out/demo.h and out/libdemo.a\n"
      "  attnc generate --name demo --head-dim 64,128 --dtype f32,bf16 -o out");
  const auto list = [&](const std::string& flag, auto& values, const std::string& help) {
    return command.add_option(flag, values, help)->delimiter(',')->allow_extra_args(false);
  };
  auto* spec =
      command.add_option("SPEC", a->spec, "A spec file (TOML)")->check(input_file("the spec"));
  command.add_option("-o,--output", a->directory, "The directory to write to")->required();
  auto* name = command.add_option("--name", a->name, "Instead of a spec: the library's name")
                   ->check(name_fault)
                   ->excludes(spec);
  const CLI::Range dimension(1, dsl::kMaxHeadDim);
  auto* head_dims =
      list("--head-dim", a->head_dims, "Head dimensions")->check(dimension)->needs(name);
  auto* value_dims = list("--value-dim", a->value_dims, "Value dimensions, if they differ")
                         ->check(dimension)
                         ->needs(name);
  if (read_model) {
    command.add_option("--model", a->model, "Instead of a spec: a folder with config.json")
        ->excludes(spec, head_dims, value_dims);
  }
  list("--dtype", a->dtypes, "f32 (the default), f16, bf16")->check(dtype_fault)->excludes(spec);
  list("--cache-dtype", a->cache_dtypes,
       "Further types of keys and values: those, i8, q8_0 or q4_0")
      ->check(dtype_fault)
      ->excludes(spec);
  list("--arithmetic", a->arithmetics, "What products may be computed in: f32, bf16, i16, i8")
      ->check(arithmetic_fault)
      ->excludes(spec);
  command.add_flag("--backward", a->backward, "Also the backward pass, on CPU targets")
      ->excludes(spec);
  list("--target", a->targets,
       fmt::format("{} or host; by default every CPU of this machine's architecture",
                   fmt::join(abi::kTargetNames, ", ")));
  auto* tuning =
      command.add_option("--tuning", a->tunings, "A file from `attnc tune`; may be repeated")
          ->allow_extra_args(false);
  command
      .add_flag("--this-machine-only", a->this_machine_only,
                "Skip schedules that were tuned on another CPU, instead of warning")
      ->needs(tuning);
  list("--emit", a->emit, "Also write these stages of each kernel")
      ->check(CLI::IsMember({"stmt", "asm", "mlir", "ptx"}));
  command.add_flag("--no-cubins", a->no_cubins, "Embed PTX alone, even if ptxas is on the PATH");
  command.add_flag("--shared", a->shared, "Also link libNAME.so, with cc or $CC");
  command.add_flag("--progress", a->progress, "Say how many objects have been compiled");
  auto* depfile =
      command.add_option("--depfile", a->depfile, "Write a Make rule that lists the inputs");
  command.add_option("--depfile-for", a->depfile_for, "Which tool reads it; by default, make")
      ->check(CLI::IsMember({"make", "ninja"}))
      ->needs(depfile);
  command.callback(
      [a, read_model] { generate(a->model.empty() ? *a : with_needs(*a, read_model(a->model))); });
}

}  // namespace attnc::tools
