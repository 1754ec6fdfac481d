#include "runtime/cpu/layer/head_steps.h"

#include <array>
#include <cmath>

#include "runtime/call/layer/layer_shape.h"

namespace attnc::runtime {
namespace {

constexpr int64_t kHeadsAtOnce = 16;
using HeadTable = std::array<const void*, kHeadsAtOnce>;

HeadTable table_of(RowView<float> heads, Range some) {
  HeadTable table{};
  for (int64_t n = 0; n < some.size(); ++n) table[n] = heads[some.begin + n];
  return table;
}

}  // namespace

Norm::Norm(const Backend& backend, const float* gains, std::string_view name,
           const std::vector<int64_t>& order, float epsilon)
    : kernels_(backend.kernels),
      width_(std::ssize(order)),
      epsilon_(checked_norm(gains, name, width_, epsilon)) {
  if (!gains) return;
  for (const int64_t x : order) gains_.push_back(gains[x]);
  gains_.resize(backend.padded(width_));
}

void Norm::apply(RowView<float> heads, int64_t count) const {
  if (!enabled()) return;
  Range{0, count}.for_pieces(kHeadsAtOnce, [&](Range some) {
    std::array<float, kHeadsAtOnce> spare{};
    call(kernels_->normalise, {table_of(heads, some).data(), gains_.data(), spare.data(), epsilon_,
                               i32(some.size()), i32(width_)});
  });
}

Rotary::Rotary(const Backend& backend, const attnc_layer_config& config, int64_t dim)
    : kernels_(backend.kernels),
      frequencies_(config, dim),
      interleaved_(config.rotary == ATTNC_ROTARY_INTERLEAVED) {}

void Rotary::reorder(std::span<int64_t> rows, int64_t head_dim, int64_t first) const {
  const int64_t pairs = frequencies_.pairs();
  for (int64_t start = first; interleaved_ && start < std::ssize(rows); start += head_dim) {
    const std::span turned = rows.subspan(start, 2 * pairs);
    const std::vector before(turned.begin(), turned.end());
    for (int64_t d = 0; d < 2 * pairs; ++d) turned[d] = before[(2 * (d % pairs)) + (d / pairs)];
  }
}

std::vector<int64_t> Rotary::order(int64_t head_dim, int64_t heads) const {
  std::vector<int64_t> components = every_index(heads * head_dim);
  reorder(components, head_dim);
  return components;
}

Rotary::Angles::Angles(Arena& arena, const Backend& backend, int64_t head_dim)
    : stride(backend.padded(head_dim / 2)),
      cos(arena.take<float>(stride)),
      sin(arena.take<float>(stride)),
      spare(arena.take<float>(kHeadsAtOnce, stride)) {}

void Rotary::aim(const Angles& angles, int64_t position, int64_t length) const {
  const std::vector<double>& frequencies = frequencies_.at(length);
  const double magnitude = frequencies_.magnitude();
  for (size_t i = 0; i < frequencies.size(); ++i) {
    // In f32 the angle would be off by a hundredth of a radian at 100,000 tokens.
    const double angle = static_cast<double>(position) * frequencies[i];
    angles.cos[i] = static_cast<float>(magnitude * std::cos(angle));
    angles.sin[i] = static_cast<float>(magnitude * std::sin(angle));
  }
}

void Rotary::apply(const Angles& angles, RowView<float> heads, int64_t count) const {
  if (!enabled()) return;
  const int64_t pairs = frequencies_.pairs();
  Range{0, count}.for_pieces(kHeadsAtOnce, [&](Range some) {
    call(kernels_->rotate,
         {table_of(heads, some).data(), table_of(heads.from(pairs), some).data(),
          table_of({angles.cos, 0}, some).data(), table_of({angles.sin, 0}, some).data(),
          angles.spare, i32(angles.stride), i32(some.size()), i32(pairs)});
  });
}

}  // namespace attnc::runtime
