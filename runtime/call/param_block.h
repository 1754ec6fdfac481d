// A library's params struct, filled in by name, for callers that have no generated header.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/abi/kernel_abi.h"

namespace attnc::runtime {

/// Reads an array from a params struct. The extents past its rank are 1, as are all of a scalar's.
inline abi::Param::Array array_in(const void* params, const abi::Param& param) {
  abi::Param::Array array{};
  if (param.rank > 0) {
    std::memcpy(&array, static_cast<const std::byte*>(params) + param.offset,
                abi::Param::Array::field_size(param.rank));
  }
  std::ranges::fill(std::span(array.shape).subspan(param.rank), 1);
  return array;
}

/// The array must have been checked.
inline int64_t elements_in(const abi::Param::Array& array) {
  return int64_t{array.shape[0]} * array.shape[1] * array.shape[2] * array.shape[3];
}

class ParamBlock {
 public:
  /// Starts from the spec's defaults.
  explicit ParamBlock(const attnc_library& library)
      : params_(library.params, library.param_count),
        bytes_(static_cast<const std::byte*>(library.default_params),
               static_cast<const std::byte*>(library.default_params) + library.params_size) {}

  std::span<const abi::Param> params() const { return params_; }

  /// Returns null if the spec has no param of that name.
  const abi::Param* find(std::string_view name) const {
    const auto it = std::ranges::find(params_, name, &abi::Param::name);
    return it == params_.end() ? nullptr : &*it;
  }

  /// `value` is an int32_t, a float or an array's struct, as `param` says.
  template <class T>
  void set(const abi::Param& param, const T& value) {
    std::memcpy(&bytes_.at(param.offset), &value,
                std::min(sizeof(T), abi::Param::Array::field_size(param.rank)));
  }

  template <class Args>
  void attach(Args& args) const {
    args.params = bytes_.data();
    args.params_size = bytes_.size();
  }

 private:
  std::span<const abi::Param> params_;
  std::vector<std::byte> bytes_;
};

}  // namespace attnc::runtime
