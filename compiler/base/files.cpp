#include "compiler/base/files.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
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

Draft::Draft(const fs::path& path, std::initializer_list<std::string_view> parts) {
  if (fs::is_other(path)) {  // A device or a pipe must be written to, not replaced.
    const File file(std::fopen(path.c_str(), "wb"));
    if (!file || !write_all(file.get(), parts)) throw failure("write", path);
    return;
  }
  if (fs::is_directory(path)) throw failure("write", path, EISDIR);
  static std::atomic<int> drafts = 0;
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
}

Draft::~Draft() {
  if (!draft_.empty()) unlink(draft_.c_str());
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
  std::string name = fs::temp_directory_path() / "attnc-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw failure("create", name);
  path_ = name;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace attnc::compiler
