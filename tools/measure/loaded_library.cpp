#include "tools/measure/loaded_library.h"

#include <dlfcn.h>

#include <stdexcept>
#include <utility>

#include "compiler/base/files.h"
#include "compiler/emit/header.h"
#include "runtime/base/error.h"
#include "runtime/cpu/dispatch.h"

namespace attnc::tools {

compiler::CpuTarget running_target() {
  abi::Target target{};
  check(runtime::guarded([&] { target = runtime::Backend(nullptr).kernels->target; }));
  return compiler::target_of(target);
}

LoadedLibrary::LoadedLibrary() : table_(&runtime::stock_library()) {}

LoadedLibrary::LoadedLibrary(dsl::Spec spec, compiler::GenerateOptions options,
                             std::optional<compiler::Clock::time_point> deadline)
    : spec_(std::move(spec)) {
  if (options.targets.empty() && options.cuda_targets.empty()) options.targets = {running_target()};
  options.shared = true;
  const compiler::TemporaryDirectory directory;
  compiler::Child([&] {
    compiler::generate(spec_, options, directory.path());
    return std::string();
  }).wait(deadline);
  void* const handle = dlopen((directory.path() / ("lib" + spec_.name + ".so")).c_str(), RTLD_NOW);
  if (!handle) throw std::runtime_error(dlerror());  // NOLINT(concurrency-mt-unsafe)
  owner_ = {handle, dlclose};
  table_ = static_cast<const attnc_library*>(dlsym(handle, compiler::table_symbol(spec_).c_str()));
}

LoadedLibrary::LoadedLibrary(dsl::Spec spec, std::vector<uint64_t> table) : spec_(std::move(spec)) {
  const auto words = std::make_shared<std::vector<uint64_t>>(std::move(table));
  owner_ = words;
  table_ = reinterpret_cast<const attnc_library*>(words->data());
}

LoadedLibrary LoadedLibrary::open(const std::string& spec_path) {
  return spec_path.empty() ? LoadedLibrary()
                           : LoadedLibrary(dsl::parse_spec(dsl::Source::read(spec_path)));
}

Options LoadedLibrary::options(int threads, std::optional<abi::Arithmetic> arithmetic) const {
  Options options;
  options.library = table_;
  options.threads = threads;
  if (arithmetic)
    options.arithmetic =
        name_of(*arithmetic)
            .data();  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal
  if (is_for_gpu())
    options.target = abi::kTargetNames.at(static_cast<size_t>(table_->cuda_targets->target));
  return options;
}

}  // namespace attnc::tools
