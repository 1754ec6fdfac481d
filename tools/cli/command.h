// What the subcommands of `attnc` have in common.
#pragma once

#include <CLI/CLI.hpp>

#include <initializer_list>

namespace attnc::tools {

/// Adds a subcommand, with a callback that runs it and throws on failure.
using AddCommand = void (*)(CLI::App&);

void add_generate(CLI::App& app);
void add_tune(CLI::App& app);
void add_bench(CLI::App& app);
void add_run(CLI::App& app);
void add_layer(CLI::App& app);
void add_info(CLI::App& app);

/// Returns 0 on success, 1 on failure and 2 on wrong usage.
int run_command_line(int argc, char** argv, std::initializer_list<AddCommand> commands);

}  // namespace attnc::tools
