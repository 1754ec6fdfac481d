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

  /// `value` is an int32_t, a float or an abi::Param::Array, as `param` says.
  template <class T>
  void set(const abi::Param& param, const T& value) {
    std::memcpy(&bytes_.at(param.offset), &value, sizeof(T));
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
