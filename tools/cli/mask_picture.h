// A picture of which keys each query sees, and of what is computed for it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/cpu/inspect/tile_census.h"

namespace attnc::tools {

/// A grid of cells over one head's pairs, with queries down and keys across.
class MaskPicture {
 public:
  MaskPicture(int64_t queries, int64_t keys, int64_t max_rows, int64_t max_columns);

  /// Adds the tile's rows that are of head 0.
  void add(const runtime::TileCensus::Entry& tile);

  std::string text() const;
  std::string svg(const std::string& title) const;

 private:
  struct Cell {
    int64_t pairs = 0, visible = 0, in_computed_tiles = 0;

    /// 0 if it is skipped, 1 if it is hidden but computed, and then up to `levels` + 1 by how much
    /// of it is visible.
    int shade(int levels) const;
  };

  int64_t queries_, keys_, rows_, columns_;
  std::vector<Cell> cells_;
};

}  // namespace attnc::tools
