#include "tools/measure/param_values.h"

#include <fmt/format.h>

#include <charconv>
#include <stdexcept>

#include "runtime/base/range.h"
#include "tools/formats/npy.h"

namespace attnc::tools {

ParamValues::ParamValues(const attnc_library& library, const std::vector<std::string>& assignments)
    : block_(library) {
  for (const std::string& assignment : assignments) {
    const size_t equals = assignment.find('=');
    const abi::Param* const param = block_.find(assignment.substr(0, equals));
    if (!param || equals == std::string::npos) {
      std::string names;
      for (const abi::Param& known : block_.params()) names += fmt::format(" {}", known.name);
      throw std::runtime_error(
          fmt::format("--param {} is not NAME=VALUE for a param of the spec, which has{}",
                      assignment, names.empty() ? " none" : names));
    }
    const std::string value = assignment.substr(equals + 1);
    param->rank == 0 ? set_scalar(*param, value) : set_array(*param, value);
  }
  for (const abi::Param& param : block_.params()) {
    const auto sets_it = [&](const std::string& text) {
      return text.starts_with(param.name + std::string("="));
    };
    if (param.rank > 0 && std::ranges::none_of(assignments, sets_it)) {
      throw std::runtime_error(
          fmt::format("the array param '{0}' is not set; pass --param {0}=FILE.npy", param.name));
    }
  }
}

void ParamValues::set_scalar(const abi::Param& param, const std::string& text) {
  const auto parse = [&](auto value, std::string_view kind) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || *end != '\0') {
      throw std::runtime_error(
          fmt::format("the param {} is '{}', but it must be {}", param.name, text, kind));
    }
    block_.set(param, value);
  };
  if (param.kind == abi::Param::kReal) {
    parse(0.0f, "a number");
  } else if (param.kind == abi::Param::kBoolean && (text == "true" || text == "false")) {
    block_.set(param, int32_t{text == "true"});
  } else {
    parse(int32_t{0}, param.kind == abi::Param::kBoolean ? "true or false" : "a 32-bit integer");
  }
}

void ParamValues::set_array(const abi::Param& param, const std::string& path) {
  const Array& array = arrays_.emplace_back(read_npy(path));
  const bool real = param.kind == abi::Param::kReal;
  if (array.dtype != (real ? ATTNC_F32 : kInt32) || std::ssize(array.shape) != param.rank) {
    throw FormatError(path, fmt::format("the param {} needs an array of {} with {} dimension(s)",
                                        param.name, real ? "float32" : "int32", param.rank));
  }
  abi::Param::Array field = {array.bytes.data()};
  std::ranges::transform(array.shape, field.shape.begin(), runtime::i32<int64_t>);
  block_.set(param, field);
}

}  // namespace attnc::tools
