// Writing .safetensors files. The runtime reads them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "runtime/model/safetensors.h"
#include "tools/formats/array.h"

namespace attnc::tools {

using model::Safetensors;

/// A dense tensor of f32, f16 or bf16 that is to be written.
struct Stored {
  const void* data;
  attnc_dtype dtype;
  std::vector<int64_t> shape;
};

/// If this fails, an existing file is left as it was.
void write_safetensors(const std::string& path, const std::map<std::string, Stored>& tensors,
                       const std::map<std::string, std::string>& metadata);

}  // namespace attnc::tools
