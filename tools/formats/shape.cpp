#include "tools/formats/shape.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <sstream>
#include <stdexcept>

#include "dsl/language/identifier.h"
#include "runtime/base/tensor.h"
#include "runtime/call/arithmetic.h"

namespace attnc::tools {
namespace {

struct Size {
  std::string_view key;
  int64_t Shape::* field;
};

constexpr auto kSizes = std::to_array<Size>({
    {"b", &Shape::batch},
    {"h", &Shape::heads},
    {"kvh", &Shape::kv_heads},
    {"q", &Shape::q_length},
    {"k", &Shape::kv_length},
    {"d", &Shape::dim},
    {"dv", &Shape::value_dim},
    {"page", &Shape::page_size},
    {"chosen", &Shape::chosen},
    {"model", &Shape::d_model},
});

struct Flag {
  std::string_view key;
  bool Shape::* field;
};

constexpr auto kFlags = std::to_array<Flag>(
    {{"latent", &Shape::latent}, {"causal", &Shape::causal}, {"backward", &Shape::backward}});

void expect(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

std::string trimmed(const std::string& text) {
  constexpr const char* kSpaces = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpaces) + 1 - first);
}

void assign(Shape& shape, const std::string& key, const std::string& value) {
  if (const auto* size = std::ranges::find(kSizes, key, &Size::key); size != kSizes.end()) {
    int64_t& number = shape.*size->field;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), number);
    expect(error == std::errc() && *end == '\0' && number > 0 && number <= runtime::kMaxExtent,
           fmt::format("{} is '{}'; it must be an integer from 1 to {}", key, value,
                       runtime::kMaxExtent));
  } else if (key == "dtype" || key == "cache") {
    const dsl::DType type = dsl::parse_dtype(value).value_or(dsl::DType::boolean);
    expect(type <= dsl::DType::bf16 || (key == "cache" && is_quantised(type)),
           fmt::format("{} is '{}'; it must be f32, f16 or bf16, or i8, q8_0 or q4_0 for a cache",
                       key, value));
    (key == "cache" ? shape.cache_dtype : shape.dtype) = type;
  } else if (key == "arithmetic") {
    shape.arithmetic = dsl::parse_arithmetic(value);
    expect(shape.arithmetic.has_value(),
           fmt::format("arithmetic is '{}'; it must be f32, bf16, i16 or i8", value));
  } else {
    const auto* const flag = std::ranges::find(kFlags, key, &Flag::key);
    expect(flag != kFlags.end(), fmt::format("unknown key '{}'. {}", key, kShapeHelp));
    const bool on = value.empty() || value == "1" || value == "true";
    expect(on || value == "0" || value == "false", fmt::format("write '{}', or leave it out", key));
    shape.*flag->field = on;
  }
}

}  // namespace

Shape parse_shape(std::string_view text) {
  Shape shape;
  std::set<std::string> seen;
  std::istringstream items(dsl::lower_case(text));
  for (std::string item; std::getline(items, item, ',');) {
    if (trimmed(item).empty()) continue;
    const size_t equals = item.find('=');
    const std::string key = trimmed(item.substr(0, equals));
    const std::string value = equals == std::string::npos ? "" : trimmed(item.substr(equals + 1));
    // An unset shell variable leaves "causal=", which must not mean "causal".
    expect(equals == std::string::npos || !value.empty(),
           fmt::format("{} has no value after '='", key));
    expect(seen.insert(key).second, fmt::format("{} is given twice", key));
    assign(shape, key, value);
  }

  const auto fill = [](int64_t& field, int64_t with) { field = field == 0 ? with : field; };
  fill(shape.dim, shape.d_model / shape.heads);
  fill(shape.value_dim, shape.dim);
  fill(shape.kv_heads, shape.heads);
  fill(shape.q_length, shape.kv_length);
  fill(shape.kv_length, shape.q_length);
  if (!seen.contains("cache") && shape.d_model == 0) shape.cache_dtype = shape.dtype;
  expect(shape.dim > 0 && shape.q_length > 0, "a shape needs d, and q or k");
  expect(shape.heads % shape.kv_heads == 0, "h must be a multiple of kvh");
  expect(shape.d_model == 0 || (shape.q_length == shape.kv_length && shape.dim == shape.value_dim &&
                                shape.page_size == 0 && !seen.contains("cache")),
         "a layer's shape has q = k, and no dv, cache or page");
  expect(!shape.backward ||
             (shape.d_model == 0 && shape.page_size == 0 && !is_quantised(shape.cache_dtype)),
         "a backward shape has no model, page or quantised cache");
  expect((!shape.latent && shape.chosen == 0) || (!shape.backward && shape.d_model == 0),
         "latent and chosen are for attention's forward pass alone");
  expect(!shape.latent || shape.value_dim <= shape.dim, "a latent shape's dv must be at most d");
  expect(shape.chosen <= shape.kv_length, "chosen must be at most k");
  expect(shape.chosen == 0 || !shape.causal, "a shape has chosen or causal, but not both");
  expect(!is_blocked(shape.cache_dtype) ||
             (shape.dim % abi::kBlock == 0 && shape.value_dim % abi::kBlock == 0),
         "a cache in blocks needs d and dv to be multiples of 32");
  return shape;
}

dsl::Spec spec_for(const std::vector<Shape>& shapes) {
  std::set<dsl::HeadShape> heads;
  std::set<dsl::DType> dtypes;
  std::set<dsl::DType> cache_dtypes;
  std::set<abi::Arithmetic> arithmetics;
  for (const Shape& s : shapes) {
    expect(std::max(s.dim, s.value_dim) <= dsl::kMaxHeadDim,
           fmt::format("head dimension {} is above the limit of {}", std::max(s.dim, s.value_dim),
                       dsl::kMaxHeadDim));
    heads.insert({static_cast<int>(s.dim), static_cast<int>(s.value_dim)});
    dtypes.insert(s.dtype);
    cache_dtypes.insert({s.dtype, s.cache_dtype});
    for (const abi::Arithmetic each : runtime::at_least_as_exact(s.permitted())) {
      if (s.arithmetic || !is_integer(each)) arithmetics.insert(each);
    }
  }
  return {.name = "attnc_stock",
          .heads = {heads.begin(), heads.end()},
          .dtypes = {dtypes.begin(), dtypes.end()},
          .cache_dtypes = {cache_dtypes.begin(), cache_dtypes.end()},
          .backward = std::ranges::any_of(shapes, &Shape::backward),
          .arithmetics = {arithmetics.begin(), arithmetics.end()}};
}

abi::Arithmetic Shape::permitted() const {
  const bool all_bf16 = dtype == dsl::DType::bf16 && cache_dtype == dsl::DType::bf16;
  return arithmetic.value_or(all_bf16 ? abi::Arithmetic::bf16 : abi::Arithmetic::f32);
}

int64_t Shape::rows_together() const { return (chosen != 0 ? 1 : q_length) * (heads / kv_heads); }

std::string Shape::text() const {
  std::string text = fmt::format("b={},h={},kvh={},q={},k={},d={}", batch, heads, kv_heads,
                                 q_length, kv_length, dim);
  if (value_dim != dim) text += fmt::format(",dv={}", value_dim);
  if (page_size != 0) text += fmt::format(",page={}", page_size);
  if (chosen != 0) text += fmt::format(",chosen={}", chosen);
  if (d_model != 0) text += fmt::format(",model={}", d_model);
  text += fmt::format(",dtype={}", name_of(dtype));
  if (cache_dtype != dtype && d_model == 0) text += fmt::format(",cache={}", name_of(cache_dtype));
  if (arithmetic) text += fmt::format(",arithmetic={}", name_of(*arithmetic));
  for (const Flag& flag : kFlags) {
    if (this->*flag.field) text += fmt::format(",{}", flag.key);
  }
  return text;
}

}  // namespace attnc::tools
