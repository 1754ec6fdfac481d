#include "tools/formats/safetensors.h"

#include <nlohmann/json.hpp>

#include "compiler/base/files.h"

namespace attnc::tools {

void write_safetensors(const std::string& path, const std::map<std::string, Stored>& tensors,
                       const std::map<std::string, std::string>& metadata) {
  const std::map<attnc_dtype, std::string> types = {
      {ATTNC_F32, "F32"}, {ATTNC_F16, "F16"}, {ATTNC_BF16, "BF16"}};
  nlohmann::json header = {{"__metadata__", metadata}};
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const size_t begin = data.size();
    data.append(static_cast<const char*>(tensor.data),
                byte_count(tensor.shape, size_of(tensor.dtype)).value_or(0));
    header[name] = {{"dtype", types.at(tensor.dtype)},
                    {"shape", tensor.shape},
                    {"data_offsets", {begin, data.size()}}};
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  compiler::write_atomically(
      path, {std::string_view(reinterpret_cast<const char*>(&length), sizeof(length)), text, data});
}

}  // namespace attnc::tools
