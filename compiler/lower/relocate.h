// The pass that takes a lowered pipeline from Halide's buffers to the kernel ABI's plain pointers.
#pragma once

#include <Halide.h>

#include <map>
#include <string>

namespace attnc::compiler {

/// Where a buffer's elements are: in a strided tile, or in a row table with a pointer to each row.
struct Location {
  std::string pointer;  ///< The variable that holds the tile's address, or the row table's.
  Halide::Expr origin;  ///< This is added to each index, as Halide counts from a region's corner.

  // The other fields describe row tables.
  Halide::Expr width;  ///< If this is defined, loads past it give 0 and stores past it are dropped.
  /// Whether every load that may pass `width` is masked. A branch would part products from their
  /// sums.
  bool masks_cheaply = false;
  bool is_row_table = false;
  Halide::Expr shift = 0;  ///< How many bytes each row is past its pointer.

  /// A row may be cut into blocks of `size` bytes, each with `elements` of the buffer from the byte
  /// `start` on. They need no alignment, and no access may span two blocks.
  struct Blocks {
    int elements = 0, size = 0, start = 0;
  } blocks;
};

/// The name of a row table's symbolic stride, which never gets a value. Halide computes an index as
/// `column + row * stride`, and the pass recovers the row and the column from that.
inline constexpr const char* kRowStride = "row_stride";

struct Layout {
  std::map<std::string, Location> locations;   ///< The key is the buffer's name.
  std::map<std::string, Halide::Expr> fields;  ///< Keys are Halide's names, such as "f.stride.1".
};

/// Rewrites every access to the buffers that `layout` names. Throws std::logic_error if `stmt`
/// stores to none of them, since Halide then no longer lowers a stage as this pass expects.
Halide::Internal::Stmt relocate(const Halide::Internal::Stmt& stmt, const Layout& layout);

/// Loads element `index` of the array that the variable `pointer` points to.
Halide::Expr load(Halide::Type type, const std::string& pointer, const Halide::Expr& index);
Halide::Expr load_pointer(const std::string& table, const Halide::Expr& index);

}  // namespace attnc::compiler
