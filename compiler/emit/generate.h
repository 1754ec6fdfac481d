// From a spec to the files that an application links.
#pragma once

#include <filesystem>
#include <string>

#include "compiler/emit/library.h"
#include "compiler/emit/options.h"
#include "dsl/language/spec.h"

namespace attnc::compiler {

/// Writes <name>.h and lib<name>.a into `directory`, each atomically and only once all has
/// compiled. The same input gives the same bytes.
void generate(const dsl::Spec& spec, const GenerateOptions& options,
              const std::filesystem::path& directory);

std::string halide_version();

}  // namespace attnc::compiler
