#include "dsl/language/spec.h"

// A malformed file such as "[=" breaks assertions in toml++ 3.3, and with NDEBUG those become
// assumptions for the optimiser. With both turned off, it reports such a file properly.
#undef NDEBUG
#define TOML_ASSERT(condition) static_assert(true)

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "dsl/language/identifier.h"
#include "dsl/language/parser.h"
#include "runtime/abi/kernel_abi.h"

namespace attnc::dsl {
namespace {

constexpr auto kKeys = std::to_array<std::string_view>(
    {"name", "head_dim", "value_dim", "dtype", "cache_dtype", "arithmetic", "score", "mask",
     "minus_inf_hides", "backward", "params", "let"});
constexpr size_t kMaxParams = abi::kMaxParams;
constexpr size_t kMaxDefinitions = 256;
constexpr int kMaxDots = 4096;

struct DTypeName {
  std::string_view name;
  DType type;
};

// The first name of each type is the one that is printed.
constexpr auto kDTypeNames = std::to_array<DTypeName>({
    {"f32", DType::f32},
    {"f16", DType::f16},
    {"bf16", DType::bf16},
    {"i8", DType::i8},
    {"bool", DType::boolean},
    {"q8_0", DType::q8_0},
    {"q4_0", DType::q4_0},
    {"float32", DType::f32},
    {"fp32", DType::f32},
    {"float16", DType::f16},
    {"fp16", DType::f16},
    {"bfloat16", DType::bf16},
    {"int8", DType::i8},
});

template <class T>
void sort_distinct(std::vector<T>& items) {
  std::ranges::sort(items);
  items.erase(std::unique(items.begin(), items.end()), items.end());
}

// Returns the offset in `text` of byte `index` of the TOML string that opens at `quote`.
size_t offset_in_string(std::string_view text, size_t quote, size_t index) {
  const bool escapes = text[quote] == '"';
  const bool multi_line = text.substr(quote, 3) == std::string(3, text[quote]);
  size_t at = quote + (multi_line ? 3 : 1);
  if (multi_line && text[at] == '\n') ++at;
  for (; at + 1 < text.size(); --index) {
    const auto is_escape = [&] { return escapes && text[at] == '\\'; };
    while (is_escape() && std::isspace(static_cast<unsigned char>(text[at + 1])) != 0) {
      at = text.find_first_not_of(" \t\n", at + 1);
    }
    if (index == 0) break;
    if (!is_escape()) {
      at += 1;
    } else if (text[at + 1] == 'u' || text[at + 1] == 'U') {
      at += text[at + 1] == 'u' ? 6 : 10;
    } else {
      at += 2;
    }
  }
  return at;
}

// toml++ has undefined behaviour on some letters, such as an accented one outside quotes. In a
// valid spec only comments go beyond ASCII, so the parser is given U+FFFD for each such character.
std::string for_toml(std::string_view text) {
  std::string safe;
  for (const char byte : text) {
    if ((byte & 0x80) == 0) safe += byte;
    if ((byte & 0xC0) == 0xC0) safe += "\uFFFD";
    if ((byte & 0xC0) == 0x80 && !safe.ends_with("\uFFFD")) safe += "\uFFFD";
  }
  return safe;
}

class SpecReader {
 public:
  explicit SpecReader(const Source& source) : source_(source) {
    // Each dot may nest a key one deeper, and toml++ recurses on that without a limit.
    if (std::ranges::count(source.text(), '.') > kMaxDots)
      source.fail(0, fmt::format("the file has more than the limit of {} dots", kMaxDots));
    try {
      table_ = toml::parse(for_toml(source.text()));
    } catch (const toml::parse_error& error) {
      fail(error, "{}", error.description());
    }
  }

  Spec read() const {
    for (const auto& [key, value] : table_) {
      if (std::ranges::find(kKeys, key.str()) == kKeys.end()) {
        fail(key, "unknown key '{}'; the keys are {}", key.str(), fmt::join(kKeys, ", "));
      }
    }
    Spec spec{.name = name(), .heads = heads(), .dtypes = dtypes("dtype")};
    if (spec.dtypes.empty()) spec.dtypes = {DType::f32};
    spec.cache_dtypes = dtypes("cache_dtype");
    spec.cache_dtypes.insert(spec.cache_dtypes.end(), spec.dtypes.begin(), spec.dtypes.end());
    sort_distinct(spec.cache_dtypes);
    spec.params = params();
    const std::vector<Definition> named = definitions(spec.params);
    spec.score = expression(table_.get("score"), "score", spec.params, Kind::real, named);
    spec.mask = expression(table_.get("mask"), "mask", spec.params, Kind::boolean, named);
    spec.minus_inf_hides = flag("minus_inf_hides");
    if (spec.minus_inf_hides && spec.score.empty())
      fail(*table_.get("minus_inf_hides"), "'minus_inf_hides' needs a 'score'");
    spec.backward = flag("backward");
    spec.arithmetics = arithmetics();
    return spec;
  }

 private:
  template <class Located>
  size_t offset_of(const Located& where) const {
    return source_.offset_of(where.source().begin.line, where.source().begin.column);
  }

  // Pasted text brings curly quotes, dashes and no-break spaces, which look like ASCII's. The
  // parsers see only U+FFFD there, so their own messages would not name the cause.
  [[noreturn]] void fail_at(size_t offset, std::string_view message) const {
    const std::string_view text = source_.text();
    if (offset < text.size() && (text[offset] & 0x80) != 0)
      source_.fail(offset,
                   "this character is not ASCII, and only a comment may hold it; retype it");
    source_.fail(offset, message);
  }

  template <class Located, class... Args>
  [[noreturn]] void fail(const Located& where, fmt::format_string<Args...> format,
                         Args&&... args) const {
    fail_at(offset_of(where), fmt::format(format, std::forward<Args>(args)...));
  }

  const toml::node& required(std::string_view key) const {
    if (!table_.contains(key)) source_.fail(0, fmt::format("the key '{}' is required", key));
    return *table_.get(key);
  }

  std::string text_of(const toml::node& node, std::string_view key) const {
    if (!node.is_string()) fail(node, "'{}' must be a string", key);
    return node.as_string()->get();
  }

  bool flag(std::string_view key) const {
    const toml::node* node = table_.get(key);
    if (node && !node->is_boolean()) fail(*node, "'{}' must be true or false, without quotes", key);
    return node && node->as_boolean()->get();
  }

  /// Returns the elements of a list, or a single value as a list of one.
  std::vector<const toml::node*> items_of(const toml::node& node) const {
    if (!node.is_array()) return {&node};
    std::vector<const toml::node*> items;
    for (const toml::node& item : *node.as_array()) items.push_back(&item);
    if (items.empty()) fail(node, "the list is empty");
    return items;
  }

  std::string name() const {
    const toml::node& node = required("name");
    std::string name = text_of(node, "name");
    if (const auto fault = identifier_fault(name)) fail(node, "the name {}", *fault);
    if (name == "attnc") fail(node, "the name 'attnc' belongs to the runtime library");
    return name;
  }

  int dimension(const toml::node& node) const {
    if (lower_case(node.value_or(std::string())) == "any") return HeadShape::kAny;
    const int64_t dim = node.is_number() ? node.value_or(int64_t{0}) : 0;
    if (dim < 1 || dim > kMaxHeadDim) {
      fail(node, "a dimension must be an integer from 1 to {}, or \"any\"", kMaxHeadDim);
    }
    return static_cast<int>(dim);
  }

  std::vector<HeadShape> heads() const {
    const auto dims = items_of(required("head_dim"));
    const toml::node* value_dim = table_.get("value_dim");
    const auto value_dims = value_dim ? items_of(*value_dim) : dims;
    if (value_dim && value_dims.size() != dims.size() && value_dims.size() != 1) {
      fail(*value_dim, "value_dim has {} entries but head_dim has {}; they pair up",
           value_dims.size(), dims.size());
    }
    std::vector<HeadShape> heads;
    for (size_t i = 0; i < dims.size(); ++i) {
      const toml::node& partner = *value_dims[i % value_dims.size()];
      const HeadShape head = {dimension(*dims[i]), dimension(partner)};
      if ((head.dim == HeadShape::kAny) != (head.value_dim == HeadShape::kAny)) {
        fail(partner, R"("any" pairs only with "any")");
      }
      heads.push_back(head);
    }
    sort_distinct(heads);
    return heads;
  }

  std::vector<DType> dtypes(std::string_view key) const {
    const bool of_cache = key == "cache_dtype";
    std::vector<DType> types;
    if (!table_.contains(key)) return types;
    for (const toml::node* item : items_of(*table_.get(key))) {
      const std::string name = text_of(*item, key);
      const std::optional<DType> type = parse_dtype(name);
      if (!type || *type == DType::boolean || (is_quantised(*type) && !of_cache)) {
        fail(*item, "'{}' is not a {}; use f32, f16, bf16{}", name, key,
             of_cache ? ", i8, q8_0, q4_0" : "");
      }
      if (is_blocked(*type) && std::ranges::none_of(heads(), &HeadShape::has_whole_blocks))
        fail(*item, "{} needs head and value dimensions that are multiples of {}", name,
             abi::kBlock);
      types.push_back(*type);
    }
    sort_distinct(types);
    return types;
  }

  std::vector<abi::Arithmetic> arithmetics() const {
    std::vector<abi::Arithmetic> listed;
    if (!table_.contains("arithmetic")) return listed;
    for (const toml::node* item : items_of(*table_.get("arithmetic"))) {
      const std::string name = text_of(*item, "arithmetic");
      const std::optional<abi::Arithmetic> arithmetic = parse_arithmetic(name);
      if (!arithmetic) {
        fail(*item, "'{}' is not an arithmetic; use {}", name,
             fmt::join(abi::kArithmeticNames, ", "));
      }
      listed.push_back(*arithmetic);
    }
    sort_distinct(listed);
    return listed;
  }

  std::string own_name(const toml::key& key, std::string_view of) const {
    std::string name(key.str());
    if (const auto fault = identifier_fault(name)) fail(key, "a {}'s name {}", of, *fault);
    if (is_reserved(name) || is_reserved_in_c(name)) {
      fail(key, "'{}' is reserved; choose another name", name);
    }
    return name;
  }

  Param param(const toml::key& key, const toml::node& node) const {
    const std::string name = own_name(key, "param");
    if (const auto* flag = node.as_boolean())
      return {name, Kind::boolean, 0, flag->get() ? 1. : 0.};
    if (const auto* integer = node.as_integer()) {
      if (!std::in_range<int32_t>(integer->get())) fail(node, "an integer must fit in 32 bits");
      return {name, Kind::integer, 0, static_cast<double>(integer->get())};
    }
    if (const auto* real = node.as_floating_point()) {
      if (!(std::abs(real->get()) <= std::numeric_limits<float>::max())) {
        fail(node, "a default must be finite in f32");
      }
      return {name, Kind::real, 0, real->get()};
    }
    const std::string type = lower_case(node.value_or(std::string()));
    std::string brackets;
    for (int rank = 1; rank <= Param::kMaxRank; ++rank) {
      brackets += "[]";
      if (type == "i32" + brackets) return {name, Kind::integer, rank};
      if (type == "f32" + brackets) return {name, Kind::real, rank};
    }
    fail(node, R"(a param is a number, true, false, "i32[]" or "f32[]", with up to four "[]")");
  }

  std::vector<Param> params() const {
    const toml::node* node = table_.get("params");
    if (!node) return {};
    if (!node->is_table()) fail(*node, "'params' must be a table: write [params]");
    const toml::table& table = *node->as_table();
    if (table.size() > kMaxParams) fail(table, "there are more than {} params", kMaxParams);
    std::vector<Param> params;
    for (const auto& [key, value] : table) {
      if (value.is_string() ? key == "score" || key == "mask" : key == "backward") {
        fail(key, "'{}' is inside [params] here; move it above that line", key.str());
      }
      params.push_back(param(key, value));
    }
    std::ranges::sort(params, {}, [&](const Param& p) { return offset_of(*table.get(p.name)); });
    return params;
  }

  std::vector<Definition> definitions(const std::vector<Param>& params) const {
    const toml::node* node = table_.get("let");
    if (!node) return {};
    if (!node->is_table()) fail(*node, "'let' must be a table: write [let]");
    const toml::table& table = *node->as_table();
    if (table.size() > kMaxDefinitions)
      fail(table, "there are more than {} definitions", kMaxDefinitions);
    std::vector<Definition> named;
    for (const auto& [key, value] : table) {
      if (std::ranges::count(kKeys, key.str()) > 0)
        fail(key, "'{}' is inside [let] here; move it above that line", key.str());
      if (std::ranges::count(params, key.str(), &Param::name) > 0)
        fail(key, "'{}' is also a param", key.str());
      named.push_back({own_name(key, "definition"), text_of(value, key.str())});
    }
    // One that nothing uses is checked too.
    for (const auto& [key, value] : table) expression(&value, key.str(), params, {}, named);
    return named;
  }

  Expression expression(const toml::node* node, std::string_view key,
                        const std::vector<Param>& params, std::optional<Kind> kind,
                        const std::vector<Definition>& named) const {
    if (!node) return {};
    try {
      return parse_expression(text_of(*node, key), params, kind, named);
    } catch (const ExpressionError& error) {
      if (!error.definition.empty()) node = table_["let"][error.definition].node();
      fail_at(offset_in_string(source_.text(), offset_of(*node), error.offset()), error.what());
    }
  }

  const Source& source_;
  toml::table table_;
};

}  // namespace

std::string_view name_of(DType type) {
  return std::ranges::find(kDTypeNames, type, &DTypeName::type)->name;
}

std::optional<DType> parse_dtype(std::string_view name) {
  const auto* it = std::ranges::find(kDTypeNames, lower_case(name), &DTypeName::name);
  return it == kDTypeNames.end() ? std::nullopt : std::optional(it->type);
}

std::optional<abi::Arithmetic> parse_arithmetic(std::string_view name) {
  const std::optional<DType> type = parse_dtype(name);
  const std::string lower = type ? std::string(name_of(*type)) : lower_case(name);
  const auto* it = std::ranges::find(abi::kArithmeticNames, lower == "int16" ? "i16" : lower);
  if (it == abi::kArithmeticNames.end()) return std::nullopt;
  return abi::kArithmetics.at(it - abi::kArithmeticNames.begin());
}

bool Spec::wants(abi::Arithmetic arithmetic) const {
  if (arithmetic == abi::Arithmetic::f32) return true;
  if (!arithmetics.empty()) return std::ranges::count(arithmetics, arithmetic) > 0;
  return arithmetic == abi::Arithmetic::bf16 && std::ranges::count(dtypes, DType::bf16) > 0;
}

Spec parse_spec(const Source& source) { return SpecReader(source).read(); }

}  // namespace attnc::dsl
