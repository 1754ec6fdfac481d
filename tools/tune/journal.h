// The trials of an unfinished run, kept beside its output so that the same command can resume.
#pragma once

#include <filesystem>
#include <fstream>
#include <set>
#include <string>
#include <vector>

namespace attnc::tools {

class Journal {
 public:
  struct Record {
    std::string search;  ///< Identifies the search, by everything that its outcomes depend on.
    std::string schedule, outcome;
  };

  /// Throws std::system_error if the file cannot be written.
  explicit Journal(std::filesystem::path path);

  /// Removes the file if it holds nothing.
  ~Journal();
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;

  /// Returns a search's complete records, and marks the search as belonging to this run.
  std::vector<Record> claim(const std::string& search);
  void append(const Record& record);

  /// Drops the records of this run's searches, which have finished. Other searches' records stay.
  void close();

 private:
  std::vector<Record> read() const;

  std::filesystem::path path_;
  std::set<std::string> claimed_;
  std::ofstream file_;
};

}  // namespace attnc::tools
