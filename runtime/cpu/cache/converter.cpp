#include "runtime/cpu/cache/converter.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "runtime/base/error.h"

namespace attnc::runtime {

void Converter::widen(const attnc_tensor& from, std::span<const void* const> rows,
                      const float* scales) const {
  call(backend_.kernels->widen[kernel_type(from.dtype)],
       {.rows = rows.data(),
        .scales = scales,
        .tile = tile_,
        .factor = 1,
        .stride = i32(backend_.padded(from.shape[kColumn])),
        .count = i32(rows.size()),
        .width = i32(from.shape[kColumn])});
}

std::span<const float> Converter::widen(const attnc_tensor& from, int64_t head, int64_t row) const {
  widen(from, std::array<const void*, 1>{row_of(from, 0, head, row)}, nullptr);
  return {tile_, tile_ + from.shape[kColumn]};
}

void Converter::copy(const CacheRows& from, Place source, const CacheRows& to, Place target,
                     std::span<const float> centres) const {
  const abi::TargetKernels& kernels = *backend_.kernels;
  const int32_t width = i32(from.rows.shape[kColumn]);
  const int32_t stride = i32(backend_.padded(width));
  Range{0, from.rows.shape[kHead]}.for_pieces(kRows, [&](Range heads) {
    std::array<const void*, kRows> inputs{};
    std::array<const void*, kRows> outputs{};
    std::array<float, kRows> scales{};
    for (int64_t n = 0; n < heads.size(); ++n) {
      inputs[n] = row_of(from.rows, source.batch, heads.begin + n, source.row);
      outputs[n] = row_of(to.rows, target.batch, heads.begin + n, target.row);
      scales[n] = is_present(from.scales)
                      ? scalar_of(from.scales, source.batch, heads.begin + n, source.row)
                      : 1;
    }
    const int32_t count = i32(heads.size());
    widen(from.rows, std::span(inputs).first(count), scales.data());
    scales.fill(1);
    for (int64_t n = 0; !centres.empty() && n < count; ++n) {
      float* const row = tile_ + (n * stride);
      std::transform(row, row + width, &centres[(heads.begin + n) * width], row, std::minus());
    }
    call(kernels.narrow[kernel_type(to.rows.dtype)],
         {tile_, scales.data(), outputs.data(), stride, count, width});
    for (int64_t n = 0; is_present(to.scales) && n < count; ++n)
      scalar_of(to.scales, target.batch, heads.begin + n, target.row) = scales[n];
  });
}

void quantize(const Backend& backend, const attnc_quantize_args& args) {
  attnc_tensor x = args.x;
  CacheRows to = {args.out, args.scales};
  require(is_float(x.dtype), "x is {}, but it must be f32, f16 or bf16", type_name(x.dtype));
  check_input(x, "x", x.dtype, shape_of(x));
  require(is_quantised(to.rows.dtype), "out is {}, but it must be q8_0, q4_0 or i8",
          type_name(to.rows.dtype));
  require(x.shape[kColumn] > 0, "x has a last extent of 0; it must be at least 1");
  check_cache_type(to.rows.dtype, "out", x.shape[kColumn]);
  check_output(to.rows, "out", to.rows.dtype, shape_of(x));
  check_data(to.rows, "out");
  if (to.rows.dtype == ATTNC_I8) {
    check_output(to.scales, "scales", ATTNC_F32, shape_like(x, 1));
    check_data(to.scales, "scales");
  } else {
    require(!is_present(to.scales), "scales is given, but only i8 has scales");
  }
  require_cache_type(*backend.library, to.rows.dtype);
  if (is_empty(x)) return;
  require(to.rows.data != x.data, "out is the same memory as x, which is read while it is written");

  // A converter runs along the heads, so a short run of rows takes their place.
  constexpr int64_t kRun = 64;
  const int64_t batch = x.shape[kBatch];
  const int64_t heads = x.shape[kHead];
  const int64_t rows = x.shape[kRow];
  const int64_t width = x.shape[kColumn];
  for (attnc_tensor* t : {&x, &to.rows, &to.scales}) std::swap(t->strides[kHead], t->strides[kRow]);
  const int64_t runs = ceil_div(rows, kRun);
  const ConverterTeam team(backend, width, static_cast<double>(batch * heads * rows * width));
  team.share(batch * heads * runs, [&](const Converter& converter, int64_t task) {
    const Range run = Range{0, rows}.piece(task % runs, kRun);
    const Place place = {task / runs / heads, task / runs % heads};
    converter.copy({some_heads(x, run)}, place,
                   {some_heads(to.rows, run), some_heads(to.scales, run)}, place);
  });
}

}  // namespace attnc::runtime
