// The flags that name a layer in a safetensors file.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "tools/formats/layer_weights.h"

namespace attnc::tools {

struct LayerFile {
  void add_options(CLI::App& command) {
    command.add_option("--weights", path, "A .safetensors file")->required();
    command.add_option("--prefix", prefix, "Which layer, if the file has several");
    command.add_option("--heads", heads, "How many heads the layer has, unless the file says")
        ->check(CLI::PositiveNumber);
    command.add_option("--kv-heads", kv_heads, "How many key heads, if fewer")
        ->check(CLI::PositiveNumber);
  }

  LayerWeights read() const { return {Safetensors::open(path), prefix, heads, kv_heads}; }

  std::string path, prefix;
  int64_t heads = 0, kv_heads = 0;
};

}  // namespace attnc::tools
