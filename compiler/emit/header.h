// The C header of a generated library.
#pragma once

#include <optional>
#include <string>

#include "dsl/language/spec.h"

namespace attnc::compiler {

std::string library_header(const dsl::Spec& spec);

/// How the library's files would hide the system's, where the header cannot mend that.
std::optional<std::string> name_clash(const dsl::Spec& spec);

/// The name of the kernel table, which is all that a library exports.
inline std::string table_symbol(const dsl::Spec& spec) { return spec.name + "_library"; }

}  // namespace attnc::compiler
