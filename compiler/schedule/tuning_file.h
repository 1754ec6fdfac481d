// Tuning files: the schedules that were measured to be best, one JSON object a line
// (docs/tuning.md).
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "compiler/schedule/space.h"
#include "dsl/language/source.h"

namespace attnc::compiler {

inline constexpr int kTuningFormat = 1;

struct TuningEntry {
  std::string machine;
  std::string spec, spec_hash;
  KernelId kernel;
  Schedule schedule;
  std::string measurement = "{}";  ///< A JSON object, kept as it is.
  std::string origin;              ///< "file:line", if it was read from one.
};

/// Throws SourceError.
std::vector<TuningEntry> parse_tuning(const dsl::Source& source);
std::vector<TuningEntry> read_tuning(const std::filesystem::path& path);

/// Sorted. Of the entries for one machine, spec and kernel, only the last is kept.
std::string format_tuning(const std::vector<TuningEntry>& entries);

/// Adds an entry to a file, or makes the file. Atomic, and safe between processes.
void merge_into(const std::filesystem::path& path, const TuningEntry& entry);

}  // namespace attnc::compiler
