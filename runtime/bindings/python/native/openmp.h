// Running on PyTorch's OpenMP threads, where that is safe.
#pragma once

#include <attnc/attnc.h>

#include <string>

namespace attnc::python {

/// Looks for OpenMP in a library that is already loaded, and in what that depends on.
bool find_openmp(const std::string& library);

/// Uses OpenMP if it was found and its team is large enough. Otherwise, and always in a forked
/// child, it uses attnc's pool.
attnc_executor openmp_executor();

}  // namespace attnc::python
