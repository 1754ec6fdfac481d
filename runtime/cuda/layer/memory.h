// Device memory that a layer or its cache owns.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "runtime/cuda/device.h"

namespace attnc::runtime::cuda {

/// It belongs to the context that was current when it was made. Any thread may use or destroy it.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  explicit DeviceMemory(size_t bytes);
  template <class T>
  explicit DeviceMemory(const std::vector<T>& contents)
      : DeviceMemory(contents.size() * sizeof(T)) {
    write(contents);
  }
  DeviceMemory(DeviceMemory&& other) noexcept { *this = std::move(other); }
  DeviceMemory& operator=(DeviceMemory&& other) noexcept {
    std::swap(context_, other.context_);
    std::swap(address_, other.address_);
    return *this;
  }
  ~DeviceMemory();

  /// This is 0 if there are no bytes.
  Address address() const { return address_; }

  // These wait for all of the context's work, both before and after.
  template <class T>
  void write(const std::vector<T>& contents) const {
    copy(std::array{Copy{address_, address_of(contents.data()), contents.size() * sizeof(T)}});
  }
  template <class T>
  std::vector<T> read(size_t count) const {
    std::vector<T> contents(count);
    copy(std::array{Copy{address_of(contents.data()), address_, count * sizeof(T)}});
    return contents;
  }
  /// Sets each run of `bytes` to what the run sources[n] was.
  void reorder(std::span<const int32_t> sources, size_t bytes) const;

 private:
  struct Copy {
    Address to, from;
    size_t bytes;
  };
  void copy(std::span<const Copy> copies) const;

  Handle context_ = nullptr;
  Address address_ = 0;
};

/// Returns a table of int32 on the device, or none if it would only count from 0 to `all` - 1.
template <class Integer>
DeviceMemory table_of(const std::vector<Integer>& indices, int64_t all) {
  if (std::ssize(indices) == all && std::ranges::is_sorted(indices)) return {};
  return DeviceMemory(std::vector<int32_t>(indices.begin(), indices.end()));
}

}  // namespace attnc::runtime::cuda
