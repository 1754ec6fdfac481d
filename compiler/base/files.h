// Reading and writing files so that a failure leaves nothing half-written.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

#include "compiler/base/signals.h"

namespace attnc::compiler {

/// These throw std::runtime_error, whose message names the file.
std::string read_file(const std::filesystem::path& path);

/// An output would take the place of an input, or of another output.
class Clash : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// From now on, this process replaces that file by no name. A Clash calls it `description`.
void protect(const std::filesystem::path& path, const std::string& description);
/// Throws Clash for a protected file. Every Draft checks this.
void require_replaceable(const std::filesystem::path& path);

/// A file's new contents, written beside it. Until `commit`, the file is as it was, whatever fails.
/// A second draft of the same file is a Clash, because one of the two would be lost.
class Draft {
 public:
  Draft(const std::filesystem::path& path, std::initializer_list<std::string_view> parts);
  ~Draft();
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  void commit();

 private:
  DeferredSignals signals_;
  std::filesystem::path final_, draft_;
};

inline void write_atomically(const std::filesystem::path& path,
                             std::initializer_list<std::string_view> parts) {
  Draft(path, parts).commit();
}

/// An exclusive lock on a directory. The constructor waits until no other process holds it.
class DirectoryLock {
 public:
  explicit DirectoryLock(const std::filesystem::path& directory);
  ~DirectoryLock();
  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;

 private:
  int descriptor_;
};

/// A private directory that is removed with its owner. A forked child makes its own inside its
/// parent's, so that killing the child leaves nothing behind.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  ~TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  DeferredSignals signals_;
  std::filesystem::path path_;
};

}  // namespace attnc::compiler
