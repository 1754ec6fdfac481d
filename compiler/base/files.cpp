#include "compiler/base/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <system_error>

namespace attnc::compiler {
namespace {

namespace fs = std::filesystem;

struct CloseFile {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

std::system_error failure(std::string_view action, const fs::path& path, int cause = errno) {
  return {cause, std::generic_category(), fmt::format("cannot {} {}", action, path.string())};
}

bool write_all(std::FILE* file, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (!part.empty() && std::fwrite(part.data(), part.size(), 1, file) != 1) return false;
  }
  return std::fflush(file) == 0;
}

fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path result = fs::weakly_canonical(fs::absolute(path), error);
  return error ? path : result;
}

std::mutex files_mutex;
std::map<const Draft*, fs::path> open_drafts;
std::map<fs::path, std::string> protected_files;
std::map<fs::path, pid_t> temporary_directories;

}  // namespace

std::string read_file(const fs::path& path) {
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) throw failure("read", path);
  std::string bytes;
  std::array<char, 1 << 16> chunk{};
  while (std::feof(file.get()) == 0) {
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file.get()));
    if (std::ferror(file.get()) != 0) throw failure("read", path);
  }
  return bytes;
}

void protect(const fs::path& path, const std::string& description) {
  const std::scoped_lock lock(files_mutex);
  protected_files.emplace(resolved(path), description);
}

void require_replaceable(const fs::path& path) {
  std::error_code absent;
  if (fs::is_other(path, absent)) return;
  const std::scoped_lock lock(files_mutex);
  const fs::path destination = resolved(path);
  for (const auto& [input, description] : protected_files) {
    if (input == destination || fs::equivalent(input, destination, absent))
      throw Clash(fmt::format("{} is the same file as {}, which would be lost", path.string(),
                              description));
  }
}

Draft::Draft(const fs::path& path, std::initializer_list<std::string_view> parts) {
  require_replaceable(path);
  if (fs::is_other(path)) {  // A device or a pipe must be written to, not replaced.
    const File file(std::fopen(path.c_str(), "wb"));
    if (!file || !write_all(file.get(), parts)) throw failure("write", path);
    return;
  }
  if (fs::is_directory(path)) throw failure("write", path, EISDIR);
  const std::scoped_lock lock(files_mutex);
  const fs::path destination = resolved(path);
  for (const auto& [draft, taken] : open_drafts) {
    if (taken == destination)
      throw Clash(fmt::format("two outputs would be written to {}", path.string()));
  }
  static int drafts = 0;
  final_ = fs::is_symlink(path) ? fs::weakly_canonical(path) : path;
  draft_ = final_.parent_path() / fmt::format(".attnc-{}-{}.tmp", getpid(), drafts++);
  const File file(std::fopen(draft_.c_str(), "wb"));
  std::error_code is_new;
  const fs::perms permissions = fs::status(final_, is_new).permissions();
  if (file && !is_new) fs::permissions(draft_, permissions, is_new);
  if (!file || !write_all(file.get(), parts) || fsync(fileno(file.get())) != 0) {
    const int cause = errno;
    unlink(draft_.c_str());
    throw failure("write", path, cause);
  }
  open_drafts[this] = destination;
}

Draft::~Draft() {
  if (!draft_.empty()) unlink(draft_.c_str());
  const std::scoped_lock lock(files_mutex);
  open_drafts.erase(this);
}

void Draft::commit() {
  if (!draft_.empty() && std::rename(draft_.c_str(), final_.c_str()) != 0)
    throw failure("write", final_);
  draft_.clear();
}

DirectoryLock::DirectoryLock(const fs::path& directory)
    : descriptor_(open(directory.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) throw failure("open", directory);
  // Some network file systems have no locks, which is no reason to fail.
  flock(descriptor_, LOCK_EX);
}

DirectoryLock::~DirectoryLock() { close(descriptor_); }

TemporaryDirectory::TemporaryDirectory() {
  const std::scoped_lock lock(files_mutex);
  const auto inherited = std::ranges::find_if(
      temporary_directories, [](const auto& entry) { return entry.second != getpid(); });
  std::string name =
      (inherited == temporary_directories.end() ? fs::temp_directory_path() : inherited->first) /
      "attnc-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw failure("create", name);
  path_ = name;
  temporary_directories[path_] = getpid();
}

TemporaryDirectory::~TemporaryDirectory() {
  // The children of a killed child take a moment to die, and may still add or remove a file.
  std::error_code error;
  for (int attempt = 0; attempt < 10; ++attempt) {
    fs::remove_all(path_, error);
    if (!error) break;
  }
  const std::scoped_lock lock(files_mutex);
  temporary_directories.erase(path_);
}

}  // namespace attnc::compiler
