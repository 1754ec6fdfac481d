// The flags that name a layer in a safetensors file.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "runtime/model/layer_file.h"
#include "tools/cli/values.h"

namespace attnc::tools {

struct LayerFile : model::LayerChoice {
  /// Returns --weights, which the other flags need.
  CLI::Option* add_options(CLI::App& command) {
    auto* const weights = command.add_option("--weights", path, "A .safetensors file")
                              ->check(input_file("--weights"));
    command.add_option("--prefix", prefix, "Which layer, if the file has several")
        ->type_name(kMayBeEmpty);
    command.add_option("--heads", heads, "How many heads the layer has, unless the file says")
        ->check(CLI::PositiveNumber);
    command.add_option("--kv-heads", kv_heads, "How many key heads, if fewer")
        ->check(CLI::PositiveNumber);
    command.add_option("--ignore", ignored, "Tensors under the prefix to leave out: NAME,...")
        ->delimiter(',')
        ->allow_extra_args(false);
    for (const char* flag : {"--prefix", "--heads", "--kv-heads", "--ignore"})
      command.get_option(flag)->needs(weights);
    return weights;
  }

  auto read() const { return read_layer_file(model::Safetensors::open(path), *this); }

  std::string path;
};

}  // namespace attnc::tools
