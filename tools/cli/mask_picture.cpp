#include "tools/cli/mask_picture.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace attnc::tools {

using runtime::ceil_div;

int MaskPicture::Cell::shade(int levels) const {
  if (visible == 0) return in_computed_tiles > 0 ? 1 : 0;
  return 1 + static_cast<int>(visible == pairs ? levels : ceil_div(visible * (levels - 1), pairs));
}

MaskPicture::MaskPicture(int64_t queries, int64_t keys, int64_t max_rows, int64_t max_columns)
    : queries_(queries),
      keys_(keys),
      rows_(std::min(queries, max_rows)),
      columns_(std::min(keys, max_columns)),
      cells_(rows_ * columns_) {}

void MaskPicture::add(const runtime::TileCensus::Entry& tile) {
  for (int64_t column = tile.keys.begin * columns_ / keys_;
       column <= tile.keys.last() * columns_ / keys_; ++column) {
    const runtime::Range keys =
        tile.keys & runtime::Range{ceil_div(column * keys_, columns_),
                                   ceil_div((column + 1) * keys_, columns_)};
    for (int64_t r = 0; r < tile.rows.count; ++r) {
      if (tile.rows.heads[r] != 0) continue;
      Cell& cell = cells_[(tile.rows.queries[r] * rows_ / queries_ * columns_) + column];
      cell.pairs += keys.size();
      cell.visible += tile.visible(r, keys);
      cell.in_computed_tiles += tile.visibility == abi::kHidden ? 0 : keys.size();
    }
  }
}

std::string MaskPicture::text() const {
  constexpr std::array kShades = {" ", "·", "░", "▒", "▓", "█"};
  std::string rule;
  for (int64_t column = 0; column < columns_; ++column) rule += "─";
  std::string text = "┌" + rule + "┐\n";
  for (int64_t row = 0; row < rows_; ++row) {
    text += "│";
    for (int64_t column = 0; column < columns_; ++column)
      text += kShades.at(cells_[(row * columns_) + column].shade(4));
    text += "│\n";
  }
  return text + "└" + rule + "┘\n█ visible   ▒ partly   · hidden, in a tile that is not skipped\n";
}

std::string MaskPicture::svg(const std::string& title) const {
  constexpr std::array kFills = {"#ffffff", "#f4c78a", "#c6dbef", "#8fbfdf", "#4f97ca", "#12549b"};
  std::string cells;
  for (int64_t row = 0; row < rows_; ++row) {
    const auto shade = [&](int64_t column) { return cells_[(row * columns_) + column].shade(4); };
    for (int64_t begin = 0, end = 0; begin < columns_; begin = end) {
      while (end < columns_ && shade(end) == shade(begin)) ++end;
      if (shade(begin) == 0) continue;
      cells += fmt::format("<rect x='{}' y='{}' width='{}' height='1' fill='{}'/>\n", begin, row,
                           end - begin, kFills.at(shade(begin)));
    }
  }
  return fmt::format(
      R"(<svg xmlns='http://www.w3.org/2000/svg' width='580' height='620' font-family='sans-serif' font-size='13'>
<rect width='580' height='620' fill='white'/>
<text x='44' y='22'>{0}</text>
<text x='300' y='50' text-anchor='middle'>{1} keys</text>
<text transform='translate(32 316) rotate(-90)' text-anchor='middle'>{2} queries</text>
<svg x='44' y='60' width='512' height='512' viewBox='0 0 {3} {4}' preserveAspectRatio='none' shape-rendering='crispEdges'>
{5}</svg>
<rect x='44' y='60' width='512' height='512' fill='none' stroke='#888'/>
<rect x='44' y='589' width='12' height='12' fill='{6}'/><text x='62' y='600'>visible</text>
<rect x='134' y='589' width='12' height='12' fill='{7}'/><text x='152' y='600'>hidden, in a tile that is not skipped</text>
</svg>
)",
      title, keys_, queries_, columns_, rows_, cells, kFills.back(), kFills[1]);
}

}  // namespace attnc::tools
