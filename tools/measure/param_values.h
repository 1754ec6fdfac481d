// Values for a spec's params, from --param NAME=VALUE.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "runtime/call/param_block.h"
#include "tools/formats/array.h"

namespace attnc::tools {

inline constexpr const char* kParamHelp =
    "NAME=VALUE for a param of the spec; an array's value is a .npy file";

class ParamValues {
 public:
  ParamValues(const attnc_library& library, const std::vector<std::string>& assignments);
  ParamValues(const ParamValues&) = delete;
  ParamValues& operator=(const ParamValues&) = delete;

  const runtime::ParamBlock& block() const { return block_; }

 private:
  void set_scalar(const abi::Param& param, const std::string& text);
  void set_array(const abi::Param& param, const std::string& path);

  runtime::ParamBlock block_;
  std::deque<Array> arrays_;
};

}  // namespace attnc::tools
