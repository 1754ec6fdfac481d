#include "compiler/emit/object_cache.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <link.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "compiler/base/files.h"
#include "compiler/base/hash.h"
#include "compiler/base/process.h"

/// The build hashes the generator's compiled code into this.
extern "C" const char* const attnc_generator_hash;

namespace attnc::compiler {
namespace {

namespace fs = std::filesystem;

/// Names this generator, the compilers that it has loaded, and Halide's settings.
std::string describe_generator() {
  std::string text = attnc_generator_hash;
  const auto add_library = [](dl_phdr_info* library, size_t /*size*/, void* to) {
    const std::string_view path = library->dlpi_name;
    for (const char* compiler : {"/libHalide", "/libLLVM", "/libMLIR"}) {
      if (path.find(compiler) != std::string_view::npos)
        *static_cast<std::string*>(to) += recipe_of(fs::path(path));
    }
    return 0;
  };
  dl_iterate_phdr(add_library, &text);
  for (char* const* variable = environ; *variable; ++variable) {
    if (std::string_view(*variable).starts_with("HL_")) text += fmt::format("{}\n", *variable);
  }
  return text;
}

/// The file starts with its whole key and a hash of the rest, so a collision or damage is a miss.
struct CacheEntry {
  fs::path path() const { return folder / fmt::format("{:016x}", hash_of(key)); }
  std::string heading(std::string_view bytes) const {
    return fmt::format("{}\n{:016x}", key, hash_of(bytes));
  }

  std::optional<std::string> read() const {
    if (folder.empty() || !fs::exists(path())) return std::nullopt;
    const std::string file = read_file(path());
    const std::string bytes = file.substr(std::min(heading("").size(), file.size()));
    return file.starts_with(heading(bytes)) ? std::optional(bytes) : std::nullopt;
  }

  void write(std::string_view bytes) const {
    if (folder.empty()) return;
    fs::create_directories(folder);
    write_atomically(path(), {heading(bytes), bytes});
  }

  fs::path folder;
  std::string key;
};

}  // namespace

std::string recipe_of(const fs::path& tool) {
  // An install's copy keeps the whole seconds of the time, so it shares the build's objects.
  struct stat file = {};
  if (stat(tool.c_str(), &file) != 0) throw std::runtime_error("cannot examine " + tool.string());
  return fmt::format("{} {} {}\n", tool.filename().string(), file.st_size, file.st_mtime);
}

// These bindings stop compiling when a struct gains a field, which the recipe would otherwise miss.
std::string recipe_of(const dsl::Spec& spec) {
  const auto& [name, heads, dtypes, cache_dtypes, params, score, mask, minus_inf_hides, backward,
               arithmetics] = spec;
  std::string text = fmt::format("{} {}", minus_inf_hides, backward);
  for (const auto& [dim, value_dim] : heads) text += fmt::format(" d{}v{}", dim, value_dim);
  for (const dsl::DType type : dtypes) text += fmt::format(" q:{}", name_of(type));
  for (const dsl::DType type : cache_dtypes) text += fmt::format(" k:{}", name_of(type));
  for (const abi::Arithmetic each : arithmetics) text += fmt::format(" in:{}", name_of(each));
  for (const auto& [param, kind, rank, value] : params)
    text += fmt::format(" {}:{}[{}]={:a}", param, static_cast<int>(kind), rank, value);
  for (const dsl::Expression* expression : {&score, &mask}) {
    text += ';';
    for (const auto& [op, kind, operands, value, param] : *expression) {
      text += fmt::format(" {}:{}{}{:a},{}", static_cast<int>(op), static_cast<int>(kind), operands,
                          value, param);
    }
  }
  return text;
}

std::vector<std::string> compile_or_reuse(const std::vector<Compilation>& compilations,
                                          const GenerateOptions& options) {
  const std::string generator = describe_generator();
  std::map<std::string, std::string> results;
  std::vector<std::function<std::string()>> jobs;
  std::vector<std::string*> destinations;
  for (const Compilation& each : compilations) {
    const CacheEntry entry = {options.cache, generator + each.recipe};
    const auto [result, is_first] = results.try_emplace(each.recipe);
    if (!options.wants_listings()) {
      if (!is_first) continue;
      if (const std::optional<std::string> kept = entry.read()) {
        result->second = *kept;
        continue;
      }
    }
    destinations.push_back(&result->second);
    jobs.emplace_back([&each, entry] {
      std::string bytes = each.run();
      entry.write(bytes);
      return bytes;
    });
  }
  // Halide numbers its names from a global counter, and they affect the order of its output. A
  // process for each job makes that order the same whichever others are compiled.
  const std::vector<std::string> compiled = run_in_children(jobs, options.on_progress);
  for (size_t i = 0; i < compiled.size(); ++i) *destinations[i] = compiled[i];

  std::vector<std::string> in_order;
  in_order.reserve(compilations.size());
  for (const Compilation& each : compilations) in_order.push_back(results[each.recipe]);
  return in_order;
}

}  // namespace attnc::compiler
