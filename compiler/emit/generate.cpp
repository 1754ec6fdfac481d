#include "compiler/emit/generate.h"

#include <Halide.h>
#include <fmt/format.h>

#include <cstdlib>
#include <deque>
#include <iterator>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>

#include "compiler/base/files.h"
#include "compiler/base/process.h"
#include "compiler/emit/cuda_library.h"
#include "compiler/emit/elf_edits.h"
#include "compiler/emit/header.h"
#include "compiler/emit/object_cache.h"
#include "compiler/lower/cutter.h"

namespace attnc::compiler {
namespace {

namespace fs = std::filesystem;
using Outputs = std::map<Halide::OutputFileType, std::string>;

/// Halide's warnings, such as that x86-64 emulates f16, are nothing that a user can act on.
struct Reporter : Halide::CompileTimeErrorReporter {
  void warning(const char* /*message*/) override {}
  [[noreturn]] void error(const char* message) override {
    throw std::runtime_error(fmt::format("Halide could not compile {}: {}", unit, message));
  }

  std::string unit;
};

/// Returns the object. Nothing in it tells the unit's name, so that other libraries can reuse it.
std::string compile(const Unit& unit, const Outputs& outputs) {
  static Reporter reporter;
  reporter.unit = unit.name;
  Halide::set_custom_compile_time_error_reporter(&reporter);
  Halide::Module module("attnc", bare_target(unit.target.triple));
  module.set_any_strict_float(true);
  for (const Unit::Kernel& kernel : unit.kernels) kernel.add_to(module);
  const bool x86 = module.target().arch == Halide::Target::X86;
  if (x86) enable_branch_tracking();
  module.compile(outputs);
  const std::string object = read_file(outputs.at(Halide::OutputFileType::object));
  return x86 ? with_cet_note(object) : object;
}

void link_shared(const std::vector<std::string>& objects, const fs::path& output) {
  const char* const compiler = std::getenv("CC");  // NOLINT(concurrency-mt-unsafe)
  std::istringstream words(compiler ? compiler : "");
  std::vector<std::string> command(std::istream_iterator<std::string>(words), {});
  if (command.empty()) command = {"cc"};
  command.insert(command.end(), {"-shared", "-o", output});
  command.insert(command.end(), objects.begin(), objects.end());
  command.emplace_back("-lm");
  run_program(command);
}

/// Returns the objects, which go in `work`. What else the options ask for goes in `listings`.
std::vector<std::string> compile_all(const std::vector<Unit>& units, const fs::path& work,
                                     const GenerateOptions& options, const fs::path& listings) {
  std::vector<std::string> paths;
  std::vector<Compilation> compilations;
  for (const Unit& unit : units) {
    using enum Halide::OutputFileType;
    Outputs outputs = {{object, paths.emplace_back(work / (unit.name + ".o"))}};
    if (options.emit_stmt) outputs[stmt] = listings / (unit.name + ".stmt");
    if (options.emit_assembly) outputs[assembly] = listings / (unit.name + ".s");
    compilations.push_back({unit.recipe, [&unit, outputs] { return compile(unit, outputs); }});
  }
  const std::vector<std::string> objects = compile_or_reuse(compilations, options);
  for (size_t i = 0; i < units.size(); ++i)
    write_atomically(paths[i], {with_prefixed_symbols(objects[i], units[i].prefix())});
  return paths;
}

}  // namespace

void generate(const dsl::Spec& spec, const GenerateOptions& options, const fs::path& directory) {
  Library library = plan_library(spec, options);
  const TemporaryDirectory work;
  const fs::path done = work.path() / "done";
  fs::create_directory(done);
  std::vector<std::string> objects = compile_all(library.units, work.path(), options, done);
  if (!options.cuda_targets.empty()) cuda::add_kernels(spec, options, library, work.path(), done);

  const CpuTarget any_target =
      options.targets.empty() ? parse_targets({}).front() : options.targets.front();
  write_atomically(objects.emplace_back(work.path() / (table_symbol(spec) + ".o")),
                   {library.table.to_elf(table_symbol(spec), any_target.id)});
  Halide::create_static_library(objects, bare_target(any_target.triple),
                                done / ("lib" + spec.name + ".a"));
  if (options.shared) link_shared(objects, done / ("lib" + spec.name + ".so"));
  write_atomically(done / (spec.name + ".h"), {library_header(spec)});

  // All are written before any is replaced, so that a full disk cannot part a header from its code.
  fs::create_directories(directory);
  std::deque<Draft> drafts;
  for (const fs::path& file : fs::directory_iterator(done)) {
    drafts.emplace_back(directory / file.filename(),
                        std::initializer_list<std::string_view>{read_file(file)});
  }
  for (const auto& [path, contents] : options.other_files)
    drafts.emplace_back(path, std::initializer_list<std::string_view>{contents});
  for (Draft& draft : drafts) draft.commit();
}

std::string halide_version() {
  return fmt::format("{}.{}.{}", HALIDE_VERSION_MAJOR, HALIDE_VERSION_MINOR, HALIDE_VERSION_PATCH);
}

}  // namespace attnc::compiler
