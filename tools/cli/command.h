// What the subcommands of `attnc` have in common.
#pragma once

#include <CLI/CLI.hpp>

#include <initializer_list>
#include <string>
#include <vector>

#include "compiler/schedule/tuning.h"

namespace attnc::tools {

/// Adds a subcommand, with a callback that runs it and throws on failure.
using AddCommand = void (*)(CLI::App&);

/// What a model's layers need of a library.
struct ModelNeeds {
  std::string name;
  std::vector<int> head_dims, value_dims;
  std::vector<std::string> dtypes;
};
ModelNeeds needs_of_model(const std::string& folder);

/// The reader is a parameter because the generator that builds the runtime cannot link it.
void add_generate(CLI::App& app, decltype(&needs_of_model) read_model);
void add_tune(CLI::App& app);
void add_bench(CLI::App& app);
void add_explain(CLI::App& app);
void add_run(CLI::App& app);
void add_layer(CLI::App& app);
void add_prune(CLI::App& app);
void add_info(CLI::App& app);

/// The entries of all the files, in order. Warns of a file that has none.
std::vector<compiler::TuningEntry> read_tunings(const std::vector<std::string>& paths);

/// The schedules that tuning files hold for a spec. Prints the warnings.
compiler::Schedules choose_schedules(const std::vector<compiler::TuningEntry>& entries,
                                     const dsl::Spec& spec,
                                     const std::vector<abi::Target>& targets);

/// Returns 0 on success, 1 on failure and 2 on wrong usage.
int run_command_line(int argc, char** argv, std::initializer_list<AddCommand> commands);

}  // namespace attnc::tools
