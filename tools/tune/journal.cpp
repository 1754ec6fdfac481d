#include "tools/tune/journal.h"

#include <cerrno>
#include <sstream>
#include <system_error>
#include <utility>

#include "compiler/base/files.h"

namespace attnc::tools {
namespace {

// A tab ends each field. The newline comes first, so a record never joins a half-written one.
std::string line_of(const Journal::Record& r) {
  return "\n" + r.search + "\t" + r.schedule + "\t" + r.outcome + "\t";
}

}  // namespace

Journal::Journal(std::filesystem::path path) : path_(std::move(path)), file_(path_, std::ios::app) {
  if (!file_)
    throw std::system_error(errno, std::generic_category(), "cannot write " + path_.string());
}

Journal::~Journal() {
  std::error_code ignored;
  if (std::filesystem::file_size(path_, ignored) == 0) std::filesystem::remove(path_, ignored);
}

std::vector<Journal::Record> Journal::read() const {
  std::vector<Record> records;
  std::ifstream lines(path_);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream fields(line);
    Record record;
    for (std::string* field : {&record.search, &record.schedule, &record.outcome})
      std::getline(fields, *field, '\t');
    if (fields.good()) records.push_back(record);
  }
  return records;
}

std::vector<Journal::Record> Journal::claim(const std::string& search) {
  claimed_.insert(search);
  std::vector<Record> records = read();
  std::erase_if(records, [&](const Record& record) { return record.search != search; });
  return records;
}

void Journal::append(const Record& record) {
  file_ << line_of(record) << std::flush;
  if (!file_)
    throw std::system_error(errno, std::generic_category(), "cannot write " + path_.string());
}

void Journal::close() {
  std::string others;
  for (const Record& record : read())
    others += claimed_.contains(record.search) ? "" : line_of(record);
  compiler::write_atomically(path_, {others});
}

}  // namespace attnc::tools
