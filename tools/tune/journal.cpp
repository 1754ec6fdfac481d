#include "tools/tune/journal.h"

#include <cerrno>
#include <sstream>
#include <system_error>
#include <utility>

namespace attnc::tools {

// A record is three fields, each ended by a tab. It begins with its newline, so that it never
// continues a torn one.
Journal::Journal(std::filesystem::path path) : path_(std::move(path)), file_(path_, std::ios::app) {
  if (!file_)
    throw std::system_error(errno, std::generic_category(), "cannot write " + path_.string());
  std::ifstream lines(path_);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    Record record;
    for (std::string* field : {&record.search, &record.schedule, &record.outcome})
      std::getline(fields, *field, '\t');
    if (fields.good()) earlier_.push_back(record);
  }
}

void Journal::append(const Record& record) {
  file_ << '\n'
        << record.search << '\t' << record.schedule << '\t' << record.outcome << '\t' << std::flush;
  if (!file_)
    throw std::system_error(errno, std::generic_category(), "cannot write " + path_.string());
}

void Journal::remove() { std::filesystem::remove(path_); }

}  // namespace attnc::tools
