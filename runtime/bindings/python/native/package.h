// The functions of the Python package that native code calls: to make a result, and to convert or
// refuse an argument that is not ordinary.
#pragma once

#include <nanobind/nanobind.h>

namespace attnc::python::package {

/// It is found on first use. A local static would hold its lock while the import lets the GIL go.
class Function {
 public:
  constexpr Function(const char* module, const char* name) noexcept
      : module_(module), name_(name) {}

  nanobind::handle get() {
    if (!found_)
      found_ = nanobind::getattr(nanobind::module_::import_(module_), name_).release().ptr();
    return found_;
  }

  nanobind::object operator()(const auto&... arguments) { return get()(arguments...); }

 private:
  const char *module_, *name_;
  PyObject* found_ = nullptr;
};

#define ATTNC_FROM(module, name) inline constinit Function name("attnc." #module, #name)
ATTNC_FROM(_arrays, checked_column);
ATTNC_FROM(_arrays, checked_heads);
ATTNC_FROM(_arrays, checked_tokens);
ATTNC_FROM(_arrays, empty);
ATTNC_FROM(_arrays, empty_bytes);
ATTNC_FROM(_arrays, empty_heads);
ATTNC_FROM(_arrays, list_field);
ATTNC_FROM(_arrays, narrowed_mask);
ATTNC_FROM(_cache_types, checked_cache);
ATTNC_FROM(_cache_types, code_of);
ATTNC_FROM(_gpu, current_stream);
ATTNC_FROM(_gradients, empty_gradients);
ATTNC_FROM(_options, checked_arithmetic);
ATTNC_FROM(_options, checked_seed);
ATTNC_FROM(_options, chosen);
ATTNC_FROM(_options, position_rows);
ATTNC_FROM(_options, window_sides);
ATTNC_FROM(_results, check_out);
ATTNC_FROM(_results, clear_outside);
ATTNC_FROM(_results, deliver);
ATTNC_FROM(_results, empty_contributions);
ATTNC_FROM(_results, empty_lse);
ATTNC_FROM(_results, is_writable);
ATTNC_FROM(_scalars, counted);
ATTNC_FROM(_scalars, flag);
ATTNC_FROM(_scalars, integer);
ATTNC_FROM(_scalars, real);
ATTNC_FROM(_statistics, zero_statistics);
#undef ATTNC_FROM

inline constinit Function exported("attnc._arrays", "export");
inline constinit Function numpy_array("numpy", "ndarray");

}  // namespace attnc::python::package
