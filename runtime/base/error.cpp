#include "runtime/base/error.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <exception>
#include <new>

namespace attnc::runtime {
namespace {

// The buffer has a fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 1024> last_error;

struct Failure : std::exception {
  explicit Failure(attnc_status status) : status(status) {}
  attnc_status status;
};

void keep(fmt::string_view format, fmt::format_args args) {
  *fmt::vformat_to_n(last_error.data(), last_error.size() - 1, format, args).out = '\0';
}

}  // namespace

void throw_failure(attnc_status status, fmt::string_view format, fmt::format_args args) {
  keep(format, args);
  throw Failure(status);
}

attnc_status record_failure() noexcept {
  const auto keep_text = [](std::string_view text) {
    last_error.at(text.copy(last_error.data(), last_error.size() - 1)) = '\0';
  };
  try {
    throw;
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const std::bad_alloc&) {
    keep_text("out of memory");
    return ATTNC_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    keep_text(error.what());
  } catch (...) {
    keep_text("the executor threw an exception");
  }
  return ATTNC_INTERNAL_ERROR;
}

const char* last_failure() { return last_error.data(); }

}  // namespace attnc::runtime
