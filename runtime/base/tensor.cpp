#include "runtime/base/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "runtime/base/error.h"

namespace attnc::runtime {
namespace {

// With the axes sorted by stride, each stride must exceed the span of all the axes before it.
bool overlaps_itself(attnc_tensor t) {
  t.shape[kColumn] = row_bytes(t) / element_size(t.dtype);
  std::array<std::pair<int64_t, int64_t>, 4> axes;
  for (size_t a = 0; a < axes.size(); ++a) {
    axes[a] = {t.shape[a] > 1 ? std::abs(t.strides[a]) : 0, t.shape[a]};
  }
  std::ranges::sort(axes);
  int64_t reach = 0;
  for (const auto& [stride, extent] : axes) {
    if (extent > 1 && stride <= reach) return true;
    reach += stride * (extent - 1);
  }
  return false;
}

}  // namespace

std::string_view type_name(attnc_dtype type) {
  constexpr std::array kNames = {"absent", "f32", "f16", "bf16", "i8", "bool", "q8_0", "q4_0"};
  return type >= 0 && type < std::ssize(kNames) ? kNames[type] : "of no known type";
}

void zero_rows(const attnc_tensor& t, int64_t batch, int64_t head, Range rows) {
  for (int64_t r = rows.begin; r < rows.end; ++r)
    std::fill_n(row_of(t, batch, head, r), row_bytes(t), std::byte{0});
}

void check_cache_type(attnc_dtype type, std::string_view name, int64_t width) {
  require(is_float(type) || is_quantised(type),
          "{} is {}, but it must be f32, f16, bf16, i8, q8_0 or q4_0", name, type_name(type));
  require(!is_blocked(type) || width % abi::kBlock == 0,
          "{} is {} with a dimension of {}, which must be a multiple of {}", name, type_name(type),
          width, abi::kBlock);
}

void check_extents(const attnc_tensor& t, std::string_view name) {
  require(t.dtype >= ATTNC_F32 && t.dtype <= ATTNC_Q4_0,
          "{}.dtype is {}; it must be a type such as ATTNC_F32", name, t.dtype);
  double reach = 0;
  for (int a = kBatch; a <= kColumn; ++a) {
    require(t.shape[a] >= 0 && t.shape[a] <= kMaxExtent,
            "{}.shape[{}] is {}; an extent must be from 0 to {}", name, a, t.shape[a], kMaxExtent);
    reach += std::abs(static_cast<double>(t.strides[a]) *
                      static_cast<double>(std::max<int64_t>(t.shape[a] - 1, 1)));
  }
  require(reach < 0x1p56, "the strides of {} reach beyond any address space", name);
}

void check_layout(const attnc_tensor& t, std::string_view name) {
  check_extents(t, name);
  require(t.strides[kColumn] == 1 || t.shape[kColumn] == 1 || is_empty(t),
          "the last stride of {} is {}, but it must be 1; make a contiguous copy", name,
          t.strides[kColumn]);
}

void check_type(const attnc_tensor& t, std::string_view name, attnc_dtype type) {
  require(t.dtype == type, "{} is {}, but it must be {}", name, type_name(t.dtype),
          type_name(type));
}

void check_shape(const attnc_tensor& t, std::string_view name, const Shape& shape) {
  require(std::ranges::equal(t.shape, shape),
          "{} has shape [{}, {}, {}, {}], but it must be [{}, {}, {}, {}]", name, t.shape[0],
          t.shape[1], t.shape[2], t.shape[3], shape[0], shape[1], shape[2], shape[3]);
}

void check_output(const attnc_tensor& t, std::string_view name, attnc_dtype type,
                  const Shape& shape) {
  check_type(t, name, type);
  check_layout(t, name);
  check_shape(t, name, shape);
  require(is_empty(t) || !overlaps_itself(t),
          "the strides of {} make its elements overlap, and it is an output", name);
}

void check_input(const attnc_tensor& t, std::string_view name, attnc_dtype type,
                 const Shape& shape) {
  check_type(t, name, type);
  check_layout(t, name);
  check_shape(t, name, shape);
  check_data(t, name);
}

void check_data(const attnc_tensor& t, std::string_view name) {
  if (is_empty(t)) return;
  require(t.data != nullptr, "{}.data is null", name);
  require(reinterpret_cast<uintptr_t>(t.data) % element_size(t.dtype) == 0,
          "{}.data is not aligned to its {}-byte elements", name, element_size(t.dtype));
}

}  // namespace attnc::runtime
