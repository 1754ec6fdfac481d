#include "tools/tune/unit_cache.h"

#include <dlfcn.h>

#include <algorithm>
#include <iterator>
#include <vector>

#include "compiler/base/files.h"

namespace attnc::tools {

using compiler::Unit;

LoadedLibrary UnitCache::load_for_gpu(const compiler::Schedules& tuned,
                                      std::optional<compiler::Clock::time_point> deadline) {
  std::string key;
  for (const auto& [kernel, schedule] : tuned) {
    const std::string changes = compiler::text_of(schedule, compiler::default_schedule(kernel));
    if (!changes.empty()) key += kernel.text() + " " + changes + ";";
  }
  const compiler::GenerateOptions options = {.cuda_targets = {target_}, .tuned = tuned};
  return for_gpu_.try_emplace(key, spec_, options, deadline).first->second;
}

LoadedLibrary UnitCache::load(const compiler::Schedules& tuned,
                              std::optional<compiler::Clock::time_point> deadline) {
  if (compiler::is_cuda(target_)) return load_for_gpu(tuned, deadline);
  const compiler::Library library =
      compiler::plan_library(spec_, {.targets = {compiler::target_of(target_)}, .tuned = tuned});
  std::vector<Unit> missing;
  std::ranges::copy_if(library.units, std::back_inserter(missing), [&](const Unit& unit) {
    return !loaded_.contains({unit.name, unit.variant});
  });
  if (!missing.empty()) {
    const compiler::TemporaryDirectory directory;
    const std::filesystem::path path = directory.path() / "units.so";
    compiler::Child([&] {
      compiler::compile_shared(missing, path);
      return std::string();
    }).wait(deadline);
    const std::shared_ptr<void> handle = load_shared(path);
    for (const Unit& unit : missing) loaded_[{unit.name, unit.variant}] = handle;
  }

  std::map<std::string, void*> functions;
  for (const Unit& unit : library.units) {
    for (const Unit::Kernel& kernel : unit.kernels) {
      functions[kernel.symbol] =
          dlsym(loaded_.at({unit.name, unit.variant}).get(), kernel.symbol.c_str());
    }
  }
  return {spec_,
          library.table.load([&](const std::string& symbol) { return functions.at(symbol); })};
}

}  // namespace attnc::tools
