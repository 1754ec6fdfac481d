// The trials of an unfinished run, kept beside its output so that the same command can resume.
#pragma once

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace attnc::tools {

class Journal {
 public:
  struct Record {
    std::string search;  ///< All that must be the same for the outcome to still hold.
    std::string schedule, outcome;
  };

  /// Reads what an earlier run left, less any line that a kill cut short. Throws std::system_error
  /// if the file cannot be written.
  explicit Journal(std::filesystem::path path);

  const std::vector<Record>& earlier() const { return earlier_; }
  void append(const Record& record);

  /// The run is complete, so the next one starts afresh.
  void remove();

 private:
  std::filesystem::path path_;
  std::vector<Record> earlier_;
  std::ofstream file_;
};

}  // namespace attnc::tools
