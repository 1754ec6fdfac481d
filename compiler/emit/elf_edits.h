// What Halide's objects need before they are shipped: their symbols' full names, and on x86-64 the
// mark of Intel's CET, for shadow stacks and indirect branch tracking.
//
// A linker keeps the mark only if every object has it, so one unmarked kernel would turn the
// protection off for the whole application.
#pragma once

#include <string>

namespace attnc::compiler {

/// Makes Halide start each kernel with `endbr64`, and use no jump tables. Call it before this
/// process first compiles with Halide, because Halide reads LLVM's options only once.
void enable_branch_tracking();

/// Returns the ELF `object` with the CET note added. Throws std::logic_error if one of its global
/// functions does not start with `endbr64`, since the note would then be false.
std::string with_cet_note(std::string object);

/// Puts `prefix` before the name of each global symbol that the object defines.
std::string with_prefixed_symbols(std::string object, const std::string& prefix);

}  // namespace attnc::compiler
