// The pass that takes a lowered pipeline from Halide's buffers to the kernel ABI's plain pointers.
#pragma once

#include <Halide.h>

#include <map>
#include <string>

namespace attnc::compiler {

/// Where the elements of a buffer really are.
struct Location {
  std::string pointer;  ///< The variable that holds the tile's address, or the row table's.
  Halide::Expr origin;  ///< Added to every index, since Halide counts from the region's corner.

  // Of row tables only.
  Halide::Expr width;  ///< Loads beyond it give 0 and stores are dropped. Undefined: never met.
  bool is_row_table = false;
};

/// The name of the stride that a row table is declared with. It never gets a value: an index is
/// `column + row * stride`, and the pass takes the two apart again.
inline constexpr const char* kRowStride = "row_stride";

struct Layout {
  std::map<std::string, Location> locations;   ///< By the name of the buffer.
  std::map<std::string, Halide::Expr> fields;  ///< By Halide's name for them: "f.stride.1".
};

/// Rewrites every access to the buffers that `layout` names. Throws std::logic_error if `stmt`
/// stores to none of them, since Halide then no longer lowers a stage as this pass expects.
Halide::Internal::Stmt relocate(const Halide::Internal::Stmt& stmt, const Layout& layout);

/// Element `index` of the array that the variable `pointer` points to.
Halide::Expr load(Halide::Type type, const std::string& pointer, const Halide::Expr& index);
Halide::Expr load_pointer(const std::string& table, const Halide::Expr& index);

}  // namespace attnc::compiler
