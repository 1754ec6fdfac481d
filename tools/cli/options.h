// Options that several subcommands take.
#pragma once

#include <CLI/CLI.hpp>

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/threads/executor.h"
#include "tools/cli/values.h"
#include "tools/formats/shape.h"
#include "tools/measure/param_values.h"

namespace attnc::tools {

inline void add_threads_option(CLI::App& command, int& threads) {
  threads = attnc_default_threads();
  command.add_option("--threads", threads, "By default, every core that may be used")
      ->check(CLI::Range(int64_t{1}, runtime::Executor::kMaxThreads));
}

inline void add_arithmetic_option(CLI::App& command, std::optional<abi::Arithmetic>& arithmetic) {
  command
      .add_option_function<std::string>(
          "--arithmetic",
          [&](const std::string& name) { arithmetic = dsl::parse_arithmetic(name); },
          "What products may be computed in: f32 (the default), bf16, i16 or i8")
      ->check(arithmetic_fault);
}

inline void add_spec_options(CLI::App& command, std::string& spec,
                             std::vector<std::string>& params) {
  command.add_option("SPEC", spec, "A spec file; by default, the stock kernels")
      ->check(input_file("the spec"));
  const auto value_is_input = [](const std::string& assignment) {
    return input_file("a param's")(assignment.substr(assignment.find('=') + 1));
  };
  command.add_option("--param", params, kParamHelp)->allow_extra_args(false)->check(value_is_input);
}

inline dsl::Spec spec_or_plain(const std::string& path, const std::vector<Shape>& shapes) {
  return path.empty() ? spec_for(shapes) : dsl::parse_spec(dsl::Source::read(path));
}

inline CLI::Option* add_shape_option(CLI::App& command, std::vector<Shape>& shapes) {
  const auto parse = [&shapes](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      try {
        shapes.push_back(parse_shape(text));
      } catch (const std::invalid_argument& error) {
        throw CLI::ValidationError("--shape " + text, error.what());
      }
    }
  };
  command.footer(std::string(kShapeHelp));
  return command.add_option_function<std::vector<std::string>>("--shape", parse,
                                                               "One or more shapes");
}

}  // namespace attnc::tools
