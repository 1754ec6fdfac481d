// The rule that tells a build tool which files an output was made from.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace attnc::tools {

/// Ninja reads Make's syntax, but not its spelling of `=` and `%`.
enum class DepfileReader : uint8_t { make, ninja };

/// The paths are made absolute. Throws std::invalid_argument for one that the reader cannot spell.
std::string depfile_rule(const std::filesystem::path& target,
                         const std::vector<std::string>& inputs, DepfileReader reader);

}  // namespace attnc::tools
