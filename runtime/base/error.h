// Failures travel as exceptions inside the runtime, and become a status at the C boundary.
#pragma once

#include <attnc/attnc.h>
#include <fmt/format.h>

#include <cstddef>
#include <string_view>

#include "runtime/base/float_mode.h"

namespace attnc::runtime {

[[noreturn]] void throw_failure(attnc_status status, fmt::string_view format,
                                fmt::format_args args);

/// fmt 9 has only the conversion, which fmt 12 deprecates.
template <class Format>
fmt::string_view format_text(const Format& format) {
#if FMT_VERSION >= 100000
  return format.get();
#else
  return format;
#endif
}

/// Fails with ATTNC_INVALID_ARGUMENT unless `condition` holds.
template <class... Args>
void require(bool condition, fmt::format_string<const Args&...> format, const Args&... args) {
  if (!condition) [[unlikely]] {
    throw_failure(ATTNC_INVALID_ARGUMENT, format_text(format), fmt::make_format_args(args...));
  }
}

template <class... Args>
[[noreturn]] void throw_invalid(fmt::format_string<const Args&...> format, const Args&... args) {
  throw_failure(ATTNC_INVALID_ARGUMENT, format_text(format), fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void unsupported(fmt::format_string<const Args&...> format, const Args&... args) {
  throw_failure(ATTNC_UNSUPPORTED, format_text(format), fmt::make_format_args(args...));
}

template <class T>
T& non_null(T* pointer, std::string_view name) {
  if (!pointer) throw_failure(ATTNC_INVALID_ARGUMENT, "{} is null", fmt::make_format_args(name));
  return *pointer;
}

/// Returns the status of the exception being handled, and keeps its message for attnc_last_error().
attnc_status record_failure() noexcept;

/// The message of the calling thread's latest failure.
const char* last_failure();

/// Runs the body of an entry point in the default floating-point mode, and turns any exception into
/// a status. It is not `noexcept`, because clang-tidy would walk every call path to prove that.
template <class Body>
attnc_status guarded(Body body) {
  const FloatMode mode(FloatMode::kKept);
  try {
    body();
    return ATTNC_OK;
  } catch (...) {
    return record_failure();
  }
}

}  // namespace attnc::runtime
