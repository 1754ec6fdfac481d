#include "runtime/model/files/folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "runtime/model/files/array.h"

namespace attnc::model {

namespace fs = std::filesystem;

Folder Folder::on_disk(const std::string& path) {
  if (!fs::is_directory(path))
    throw FormatError(path, "this is not a folder; name the one that has the model's config.json");
  const auto open = [root = fs::absolute(path)](const std::string& name) {
    const fs::path file = root / name;
    if (!fs::exists(file)) return std::unique_ptr<std::ifstream>();
    if (!fs::is_regular_file(file)) throw FormatError(file.string(), "this is not a regular file");
    auto stream = std::make_unique<std::ifstream>(file, std::ios::binary);
    if (*stream) return stream;
    throw std::system_error(errno, std::generic_category(), "cannot read " + file.string());
  };
  Folder folder = {path, open};
  for (const fs::path& entry : fs::directory_iterator(path))
    folder.names.push_back(entry.filename());
  return folder;
}

bool Folder::stays_inside(const std::string& name) {
  const fs::path path = name;
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::ranges::count(path, "..") == 0;
}

std::string Folder::path_of(const std::string& name) const { return fs::path(path) / name; }

Json Folder::read_json(const std::string& name) const {
  const std::string file = path_of(name);
  const std::unique_ptr<std::istream> stream = open(name);
  if (!stream) throw FormatError(file, "there is no such file");
  if (stream->seekg(0, std::ios::end).tellg() > kMaxJsonBytes)
    throw FormatError(file, fmt::format("the file is above the limit of {} bytes", kMaxJsonBytes));
  try {
    Json json = Json::parse(stream->seekg(0), [&](int depth, auto&&...) {
      if (depth <= kMaxNesting) return true;
      throw FormatError(file, fmt::format("the file nests deeper than {}", kMaxNesting));
    });
    if (json.is_object()) return json;
  } catch (const Json::exception& error) {
    throw FormatError(file, fmt::format("this is not valid JSON: {}", error.what()));
  }
  throw FormatError(file, "the file must hold one JSON object");
}

}  // namespace attnc::model
