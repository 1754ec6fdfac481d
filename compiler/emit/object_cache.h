// Compiles in child processes, and keeps each result under a hash of all that it depends on.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "compiler/emit/options.h"
#include "dsl/language/spec.h"

namespace attnc::compiler {

struct Compilation {
  /// With the generator's own code, this text decides the result.
  std::string recipe;
  std::function<std::string()> run;
};

/// The part of a recipe for a kernel that reads the spec. It leaves out only the spec's name.
std::string recipe_of(const dsl::Spec& spec);

/// The part for a program or a library that compiles: its name, its size and when it last changed.
std::string recipe_of(const std::filesystem::path& tool);

/// Returns each result. A recipe runs once, and not at all if `options.cache` has it. Listings are
/// not kept, so every compilation runs if the options ask for any.
std::vector<std::string> compile_or_reuse(const std::vector<Compilation>& compilations,
                                          const GenerateOptions& options);

}  // namespace attnc::compiler
