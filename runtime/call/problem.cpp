#include "runtime/call/problem.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <span>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/base/tensor.h"

namespace attnc::runtime {
namespace {

constexpr int64_t kUnbounded = 4 * kMaxExtent;

void check_scales(const attnc_tensor& scales, std::string_view name, const attnc_tensor& cache) {
  if (cache.dtype != ATTNC_I8) {
    require(!is_present(scales), "{} is given, but only an i8 cache has scales", name);
    return;
  }
  require(is_present(scales), "an i8 cache needs {}, an f32 for each row", name);
  check_type(scales, name, ATTNC_F32);
  check_layout(scales, name);
  check_shape(scales, name, shape_like(cache, 1));
}

// A value without its flag would be ignored, and the answer silently wrong.
void check_scalars(const attnc_attention_args& a) {
  require(a.has_scale || a.scale == 0, "scale is set, but has_scale is 0");
  require(std::isfinite(a.scale), "scale is {}; it must be finite", a.scale);
  require(a.has_q_offset || a.q_offset == 0, "q_offset is set, but has_q_offset is 0");
  check_window(a.has_window != 0, a.window_left, a.window_right);
  // With a larger cap, an ordinary score divided by it would be denormal and flush to zero.
  require(a.softcap == 0 || (std::isnormal(a.softcap) && a.softcap > 0 && a.softcap <= 1e30f),
          "softcap is {}; it must be positive and at most 1e30, or 0 for none", a.softcap);
  check_tolerance(a.tolerance);
}

}  // namespace

attnc_attention_args checked_attention_options(const attnc_layer_config& config) {
  const attnc_attention_args options = {.causal = config.bidirectional || config.cross ? 0 : 1,
                                        .has_scale = config.has_scale,
                                        .scale = config.scale,
                                        .softcap = config.softcap,
                                        .has_window = config.has_window,
                                        .window_left = config.window_left,
                                        .window_right = config.window_right,
                                        .tolerance = config.tolerance};
  check_scalars(options);
  return options;
}

void check_starts(const int32_t* starts, std::string_view name, int64_t sequences, int64_t rows) {
  if (!starts) return;
  require(starts[0] >= 0, "{}[0] is {}; it must not be negative", name, starts[0]);
  for (int64_t b = 0; b < sequences; ++b) {
    require(starts[b] <= starts[b + 1],
            "{0}[{1}] is {2}, below the {3} before it; cumulative lengths must not decrease", name,
            b + 1, starts[b + 1], starts[b]);
  }
  require(starts[sequences] <= rows, "{} ends at {}, but the tensor has {} rows", name,
          starts[sequences], rows);
}

void check_window(bool has_window, int64_t left, int64_t right) {
  require(has_window || (left == 0 && right == 0),
          "window_left or window_right is set, but has_window is 0");
  require(left >= -1 && right >= -1,
          "the window is ({}, {}); each side must be at least 0, or -1 for no bound", left, right);
}

void check_tolerance(float tolerance) {
  require(tolerance >= 0 && tolerance <= 1, "tolerance is {}; it must be from 0 to 1", tolerance);
}

void check_slopes_and_sinks(const float* alibi_slopes, const float* sinks, int64_t heads) {
  for (int64_t h = 0; h < heads; ++h) {
    require(!alibi_slopes || std::isfinite(alibi_slopes[h]), "alibi_slopes[{}] is not finite", h);
    require(!sinks || sinks[h] < std::numeric_limits<float>::infinity(),
            "sinks[{}] is NaN or infinity; it must be finite, or -infinity for none", h);
  }
}

Problem::Problem(const attnc_attention_args& args, Wants wants, HeadNames names)
    : args(args), wants_(wants), names_(names) {
  check_queries();
  check_keys();
  if (wants == Wants::output) check_values();
  check_options();
  if (is_present(args.mask)) check_mask();
  require(!args.mask_slopes || is_float(args.mask.dtype), "mask_slopes needs an additive mask");
  if (args.indices || args.index_heads != 0 || args.index_count != 0) check_indices();
}

void Problem::check_queries() {
  const attnc_tensor& q = args.q;
  check_layout(q, "q");
  require(is_float(q.dtype), "q is {}, but it must be f32, f16 or bf16", type_name(q.dtype));
  require(q.shape[kColumn] > 0, "q has head dimension 0; it must be at least 1");
  require(q.shape[kHead] <= kMaxHeads, "q has {} heads; the limit is {}", q.shape[kHead],
          kMaxHeads);
  if (args.q_starts) {
    require(q.shape[kBatch] == 1, "with q_starts, q must have a batch of 1, not {}",
            q.shape[kBatch]);
    require(args.sequences >= 0 && args.sequences <= kMaxExtent,
            "sequences is {}; it must be from 0 to {}", args.sequences, kMaxExtent);
  } else {
    require(args.sequences == 0 || args.sequences == q.shape[kBatch],
            "sequences is {}, but q has a batch of {} and there is no q_starts", args.sequences,
            q.shape[kBatch]);
  }
  signature = {.query_type = q.dtype, .dim = q.shape[kColumn]};
  extents = {.sequences = args.q_starts ? args.sequences : q.shape[kBatch],
             .heads = q.shape[kHead],
             .q_length = q.shape[kRow]};
}

void Problem::check_keys() {
  const attnc_tensor& k = args.k;
  check_layout(k, "k");
  check_cache_type(k.dtype, "k", k.shape[kColumn]);
  require(k.shape[kColumn] == signature.dim, "k has head dimension {}, but q has {}",
          k.shape[kColumn], signature.dim);
  signature.cache_type = signature.value_type = k.dtype;
  extents.kv_heads = k.shape[kHead];
  extents.kv_length = k.shape[kRow];
  require(extents.group() * extents.kv_heads == extents.heads,
          "q has {} heads, which is not a multiple of the {} heads of k", extents.heads,
          extents.kv_heads);
  check_scales(args.k_scales, "k_scales", k);

  if (args.page_table) {
    require(!args.kv_starts, "page_table and kv_starts are both given; keys are paged or ragged");
    require(args.kv_lengths != nullptr, "a paged cache needs kv_lengths");
    require(std::has_single_bit(static_cast<uint64_t>(k.shape[kRow])),
            "the page size, k.shape[2], is {}; it must be a power of two", k.shape[kRow]);
    require(args.pages_per_sequence >= 0 && args.pages_per_sequence <= kMaxExtent / k.shape[kRow],
            "pages_per_sequence is {}; a sequence may have from 0 to {} keys",
            args.pages_per_sequence, kMaxExtent);
    extents.kv_length *= args.pages_per_sequence;
  } else if (args.kv_starts) {
    require(k.shape[kBatch] == 1, "with kv_starts, k must have a batch of 1, not {}",
            k.shape[kBatch]);
  } else {
    require(k.shape[kBatch] == extents.sequences, "k has a batch of {}, but q has {}",
            k.shape[kBatch], extents.sequences);
  }
  require(args.page_table || args.pages_per_sequence == 0,
          "pages_per_sequence is set, but page_table is null");
}

void Problem::check_values() {
  check_layout(args.v, "v");
  signature.value_dim = args.v.shape[kColumn];
  signature.value_type = args.v.dtype;
  check_cache_type(args.v.dtype, "v", signature.value_dim);
  check_shape(args.v, "v", shape_like(args.k, signature.value_dim));
  require(signature.value_dim > 0, "v has head dimension 0; it must be at least 1");
  check_scales(args.v_scales, "v_scales", args.v);
  check_output(args.out, "out", args.q.dtype, shape_like(args.q, signature.value_dim));
  if (is_present(args.lse)) check_output(args.lse, "lse", ATTNC_F32, shape_like(args.q, 1));
}

void Problem::check_options() {
  check_scalars(args);
  scale = args.has_scale ? args.scale : static_cast<float>(1 / std::sqrt(signature.dim));
  require(args.dropout >= 0 && args.dropout <= 1, "dropout is {}; it must be from 0 to 1",
          args.dropout);
  require(!(args.has_q_offset && args.q_offsets), "q_offset and q_offsets are both given");
  require(args.q_offset >= -kMaxExtent && args.q_offset <= kMaxExtent,
          "q_offset is {}; its size must be at most {}", args.q_offset, kMaxExtent);

  const auto reach = [&](int64_t side) {
    return args.has_window && side >= 0 ? std::min(side, kUnbounded) : kUnbounded;
  };
  reach_ = {reach(args.window_left), args.causal ? 0 : reach(args.window_right)};
}

void Problem::check_mask() const {
  const attnc_tensor& mask = args.mask;
  check_extents(mask, "mask");
  if (mask.strides[kColumn] != 0) check_layout(mask, "mask");
  require(!is_quantised(mask.dtype), "mask is {}, but it must be bool, f32, f16 or bf16",
          type_name(mask.dtype));
  // Where each sequence has its own length, check_sequence sees that the mask covers it.
  const Shape full = {extents.sequences, names_.list ? names_.all : extents.heads,
                      args.q_starts ? mask.shape[kRow] : extents.q_length,
                      args.kv_starts || args.page_table ? mask.shape[kColumn] : extents.kv_length};
  for (int a = kBatch; a <= kColumn; ++a) {
    require(mask.shape[a] == 1 || mask.shape[a] == full.at(a),
            "mask has shape [{}, {}, {}, {}], which does not broadcast to [{}, {}, {}, {}]",
            mask.shape[0], mask.shape[1], mask.shape[2], mask.shape[3], full[0], full[1], full[2],
            full[3]);
  }
}

void Problem::check_indices() {
  require(args.index_heads == 1 || (args.index_heads == extents.kv_heads && extents.kv_heads > 0),
          "indices has {} heads, but it must have 1, or the {} of k", args.index_heads,
          extents.kv_heads);
  require(args.index_count >= 0 && args.index_count <= kMaxExtent,
          "index_count is {}; it must be from 0 to {}", args.index_count, kMaxExtent);
  if (wants_ != Wants::output || args.dropout != 0) {
    unsupported("indices are not offered with {}; pass the same keys as a boolean mask",
                args.dropout != 0 ? "dropout" : "attention's weights or statistics");
  }
  extents.index_count = args.index_count;
}

void Problem::start_pages_at(const int32_t* first_pages) {
  first_pages_ = first_pages;
  // This bound keeps a plan's workspace the same from step to step.
  if (std::any_of(first_pages, first_pages + extents.sequences, std::identity()))
    extents.kv_length = kMaxExtent;
}

bool Problem::values_are_in_keys() const {
  return args.v.data == args.k.data && args.v.dtype == args.k.dtype &&
         signature.value_dim <= signature.dim && std::ranges::equal(args.v.strides, args.k.strides);
}

const float* Problem::needed_centres(const attnc_library& library, const Sequence& s) const {
  const bool can_tell =
      is_present(args.lse) || args.sinks || args.softcap != 0 || library.reads_scores;
  if (!key_centres_ || !can_tell) return nullptr;
  const std::span<const float> all = key_centres_->centres(s.index);
  return all.empty() ? nullptr : &all[first_centre_ * signature.dim];
}

Problem::PackedAxes Problem::packed_axes() const {
  const attnc_tensor& mask = args.mask;
  if (!is_present(mask) || is_empty(mask) || mask.shape[kBatch] > 1 || extents.sequences < 2)
    return {};
  const attnc_tensor steps = broadcast(mask);
  const auto spans = [&](Axis a, const attnc_tensor& packed) {
    return steps.strides[a] != 0 && mask.shape[a] == packed.shape[kRow];
  };
  return {args.q_starts && spans(kRow, args.q), args.kv_starts && spans(kColumn, args.k)};
}

void Problem::refuse_packed_mask() const {
  throw_invalid(
      "mask has {} rows and {} columns, like the whole ragged batch, but it is indexed from each "
      "sequence's own first query and key; give it an entry in its batch for each of the {} "
      "sequences, or cut it to the longest",
      args.mask.shape[kRow], args.mask.shape[kColumn], extents.sequences);
}

// A packed mask is accepted if both ways of indexing it give the same values. That is so for a mask
// that depends only on distances, such as a causal one.
void Problem::check_mask_is_unambiguous() const {
  const PackedAxes packed = packed_axes();
  if (!packed.any()) return;
  const attnc_tensor mask = broadcast(args.mask);
  const int64_t size = element_size(mask.dtype);
  for (int64_t b = 0; b < extents.sequences; ++b) {
    const Sequence s = sequence(b);
    const int64_t rows = mask.strides[kRow] == 0 ? std::min<int64_t>(s.q_length, 1) : s.q_length;
    const int64_t columns =
        mask.strides[kColumn] == 0 ? std::min<int64_t>(s.kv_length, 1) : s.kv_length;
    for (int64_t n = 0; n < mask.shape[kHead] * rows; ++n) {
      const std::byte* const own = row_of(mask, 0, n / rows, n % rows);
      const std::byte* const shifted =
          row_of(mask, 0, n / rows, (n % rows) + (packed.rows ? s.q_start : 0)) +
          (packed.columns ? s.kv_start * size : 0);
      if (std::memcmp(own, shifted, columns * size) != 0) refuse_packed_mask();
    }
  }
}

void Problem::check_params(const attnc_library& library) const {
  require(!args.params || std::cmp_equal(args.params_size, library.params_size),
          "params_size is {0}, but the params of library '{1}' have {2} bytes; pass its own struct "
          "with ATTNC_SET_PARAMS",
          args.params_size, library.name, library.params_size);
  for (const abi::Param& param : std::span(library.params, library.param_count)) {
    if (param.rank == 0) continue;
    const auto [data, shape] = array(library, param);
    require(data != nullptr, "the array param '{}' of library '{}' is not set", param.name,
            library.name);
    int64_t count = 1;
    for (const int32_t extent : shape)
      count = std::clamp<int64_t>(count * extent, 0, kMaxExtent + 1);
    if (count > 0 && count <= kMaxExtent) continue;
    throw_invalid("the array param '{}' has {} elements; it must have from 1 to {}", param.name,
                  fmt::format("{}", fmt::join(std::span(shape).first(param.rank), " x ")),
                  kMaxExtent);
  }
}

void Problem::check_pointers(const attnc_library& library) const {
  check_data(args.q, "q");
  check_data(args.k, "k");
  check_data(args.k_scales, "k_scales");
  check_data(args.mask, "mask");
  require(args.indices || args.index_count == 0 || is_empty(args.q), "indices is null");
  if (wants_ == Wants::output) {
    check_data(args.v, "v");
    check_data(args.v_scales, "v_scales");
    check_data(args.out, "out");
    check_data(args.lse, "lse");
    require(is_empty(args.out) || is_empty(args.k) ||
                (args.out.data != args.k.data && args.out.data != args.v.data),
            "out is the same memory as k or v, which are read while it is written");
  }
  check_params(library);
}

void Problem::check_contents(const attnc_library& library) const {
  check_pointers(library);
  check_starts(args.q_starts, "q_starts", extents.sequences, args.q.shape[kRow]);
  check_starts(args.kv_starts, "kv_starts", extents.sequences, args.k.shape[kRow]);
  for (int64_t b = 0; b < extents.sequences; ++b) check_sequence(b);
  check_mask_is_unambiguous();
  check_slopes_and_sinks(args.alibi_slopes, args.sinks, extents.heads);
  // A larger slope could take a finite entry to -infinity, and a denormal one makes NaN of that.
  for (int64_t h = 0; args.mask_slopes && h < extents.heads; ++h) {
    const float slope = args.mask_slopes[h];
    require(std::isnormal(slope) && slope > 0 && slope <= 1,
            "mask_slopes[{}] is {}; it must be above 0 and at most 1", h, slope);
  }
}

void Problem::check_sequence(int64_t b) const {
  const Sequence s = sequence(b);
  require(s.kv_length >= 0 && s.kv_length <= capacity(s),
          "kv_lengths[{}] is {}; it must be from 0 to the capacity of {}", b, s.kv_length,
          capacity(s));
  require(std::abs(s.q_offset) <= kMaxExtent, "q_offsets[{}] is {}; its size must be at most {}", b,
          s.q_offset, kMaxExtent);
  if (is_present(args.mask)) {
    const auto covers = [&](Axis a, int64_t length) {
      return args.mask.shape[a] == 1 || args.mask.shape[a] >= length;
    };
    require(covers(kRow, s.q_length) && covers(kColumn, s.kv_length),
            "mask has {} rows and {} columns, but sequence {} has {} queries and {} keys",
            args.mask.shape[kRow], args.mask.shape[kColumn], b, s.q_length, s.kv_length);
  }
  if (!args.page_table) return;
  const int64_t page_size = args.k.shape[kRow];
  const int64_t first = std::max(first_page(s), first_page_read(band(s).begin, page_size));
  for (int64_t p = first, used = ceil_div(s.kv_length, page_size); p < used; ++p) {
    require(page(s, p) >= 0 && page(s, p) < args.k.shape[kBatch],
            "page_table[{}][{}] is {}, but the cache has {} pages", b, p, page(s, p),
            args.k.shape[kBatch]);
  }
}

void Problem::check_within(const Signature& planned, const Extents& largest) const {
  const Signature& given = signature;
  if (given != planned) {
    throw_invalid(
        "the plan is for {} queries, {} keys and dimensions {} and {}, but the call has {}, {}, "
        "{} and {}; make another plan",
        type_name(planned.query_type), name_cache_types(planned), planned.dim, planned.value_dim,
        type_name(given.query_type), name_cache_types(given), given.dim, given.value_dim);
  }
  const Extents& e = extents;
  require(
      e.heads == largest.heads && e.kv_heads == largest.kv_heads,
      "the plan is for {} heads and {} key heads, but the call has {} and {}; make another plan",
      largest.heads, largest.kv_heads, e.heads, e.kv_heads);
  require(e.sequences <= largest.sequences && e.q_length <= largest.q_length &&
              e.kv_length <= largest.kv_length,
          "the plan is for at most {} sequences, {} queries and {} keys, but the call has {}, {} "
          "and {}; plan for the largest",
          largest.sequences, largest.q_length, largest.kv_length, e.sequences, e.q_length,
          e.kv_length);
  require(e.index_count <= largest.index_count,
          "the plan is for at most {} chosen keys, but the call has {}; plan for the largest",
          largest.index_count, e.index_count);
}

abi::Steps Problem::steps(const attnc_library& library, float folded_scale) const {
  abi::Steps steps{};
  if (folded_scale != scale) steps.take(abi::kScale, scale);
  if (args.softcap != 0) steps.take(abi::kSoftcap, args.softcap);
  if (library.has_score) steps.take(abi::kScore);
  if (args.alibi_slopes) steps.take(abi::kAlibi);
  return steps;
}

Sequence Problem::sequence(int64_t b) const {
  Sequence s = {.index = b,
                .q_batch = b,
                .q_length = extents.q_length,
                .kv_batch = b,
                .kv_length = extents.kv_length};
  if (args.q_starts) {
    s.q_batch = 0;
    s.q_start = args.q_starts[b];
    s.q_length = args.q_starts[b + 1] - s.q_start;
  }
  if (args.kv_starts) {
    s.kv_batch = 0;
    s.kv_start = args.kv_starts[b];
    s.kv_length = args.kv_starts[b + 1] - s.kv_start;
  }
  if (args.kv_lengths) s.kv_length = args.kv_lengths[b];
  s.q_offset = args.has_q_offset ? args.q_offset : s.kv_length - s.q_length;
  if (args.q_offsets) s.q_offset = args.q_offsets[b];
  return s;
}

}  // namespace attnc::runtime
