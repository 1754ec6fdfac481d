#include "dsl/language/parser.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <limits>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "dsl/language/tree_builder.h"

namespace attnc::dsl {
namespace {

/// The functions that are not one operation.
enum class Form : uint8_t { operation, cast, clamp };

struct Builtin {
  std::string_view name;
  Op op;
  size_t arity = 0;
  Kind kind = Kind::integer;
  double value = 0;
  Form form = Form::operation;
};

constexpr size_t kReservedCount =
    16;  // The first release had these, and a spec may reuse the rest.
constexpr auto kBuiltins = std::to_array<Builtin>({
    {"s", Op::score, 0, Kind::real},
    {"b", Op::batch},
    {"h", Op::head},
    {"q", Op::query},
    {"k", Op::key},
    {"true", Op::constant, 0, Kind::boolean, 1},
    {"false", Op::constant, 0, Kind::boolean, 0},
    {"abs", Op::abs, 1},
    {"min", Op::min, 2},
    {"max", Op::max, 2},
    {"exp", Op::exp, 1},
    {"exp2", Op::exp2, 1},
    {"log", Op::log, 1},
    {"tanh", Op::tanh, 1},
    {"sqrt", Op::sqrt, 1},
    {"floor", Op::floor, 1},
    {"row", Op::row},
    {"q_length", Op::q_length},
    {"kv_length", Op::kv_length},
    {"inf", Op::constant, 0, Kind::real, std::numeric_limits<double>::infinity()},
    {"size", Op::size, 2},
    {"sigmoid", Op::sigmoid, 1},
    {"log2", Op::log2, 1},
    {"pow", Op::pow, 2},
    {"sin", Op::sin, 1},
    {"cos", Op::cos, 1},
    {"clamp", Op::min, 3, Kind::integer, 0, Form::clamp},
    {"bool", Op::convert, 1, Kind::boolean, 0, Form::cast},
    {"int", Op::convert, 1, Kind::integer, 0, Form::cast},
    {"float", Op::convert, 1, Kind::real, 0, Form::cast},
});

struct Infix {
  std::string_view token;
  int precedence;
  Op op;
  bool swapped = false;
  bool negated = false;
};

// The first match wins, so "<=" must come before "<".
constexpr auto kInfixes = std::to_array<Infix>({
    {"||", 1, Op::logical_or},
    {"&&", 2, Op::logical_and},
    {"|", 3, Op::bit_or},
    {"^", 4, Op::bit_xor},
    {"&", 5, Op::bit_and},
    {"==", 6, Op::equal},
    {"!=", 6, Op::equal, false, true},
    {"<<", 8, Op::shift_left},
    {">>", 8, Op::shift_right},
    {"<=", 7, Op::less_equal},
    {">=", 7, Op::less_equal, true},
    {"<", 7, Op::less},
    {">", 7, Op::less, true},
    {"+", 9, Op::add},
    {"-", 9, Op::subtract},
    {"*", 10, Op::multiply},
    {"/", 10, Op::divide},
    {"%", 10, Op::modulo},
});

bool is_digit(char c) { return std::isdigit(static_cast<unsigned char>(c)) != 0; }
bool is_word(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

class Parser {
 public:
  Parser(std::span<const Param> params, std::span<const Definition> definitions)
      : params_(params), definitions_(definitions) {}

  Expression parse(std::string_view text, std::optional<Kind> result) && {
    const Term root = whole(text, 0);
    return std::move(tree_).finish(root, result);
  }

 private:
  Term whole(std::string_view text, int depth) {
    const auto outer = std::pair(std::exchange(text_, text), std::exchange(at_, 0));
    const Term root = conditional(depth);
    if (!rest().empty()) fail_expecting("an operator");
    std::tie(text_, at_) = outer;
    return root;
  }

  Term conditional(int depth) {
    const Term condition = infix(depth, 1);
    if (!accept("?")) return condition;
    const Term yes = conditional(depth + 1);
    expect(":");
    const Term no = conditional(depth + 1);
    return tree_.apply(Op::select, {condition, yes, no}, condition.offset);
  }

  Term infix(int depth, int min_precedence) {
    Term left = prefix(depth);
    for (;;) {
      const auto* op = std::ranges::find_if(
          kInfixes, [&](const Infix& candidate) { return rest().starts_with(candidate.token); });
      if (op == kInfixes.end() || op->precedence < min_precedence) return left;
      at_ += op->token.size();
      std::vector<Term> operands = {left, infix(depth, op->precedence + 1)};
      if (op->swapped) std::ranges::reverse(operands);
      left = tree_.apply(op->op, operands, left.offset);
      if (op->negated) left = tree_.apply(Op::logical_not, {left}, left.offset);
    }
  }

  Term prefix(int depth) {
    const char first = rest().empty() ? '\0' : text_[at_];
    const size_t start = at_;
    if (depth > kMaxNesting) {
      throw ExpressionError(start, fmt::format("nesting is deeper than the limit of {} levels",  //
                                               kMaxNesting));
    }
    if (accept("+")) return prefix(depth + 1);
    if (accept("-")) return tree_.apply(Op::negate, {prefix(depth + 1)}, start);
    if (accept("!")) return tree_.apply(Op::logical_not, {prefix(depth + 1)}, start);
    if (accept("~")) return tree_.complement({prefix(depth + 1).node, start});
    if (accept("(")) {
      const Term inner = conditional(depth + 1);
      expect(")");
      return {inner.node, start};
    }
    if (is_digit(first) || first == '.') return number();
    if (is_word(first)) return name(depth);
    fail_expecting("a value");
  }

  Term number() {
    const size_t start = at_;
    const char* const begin = text_.data() + start;
    const char* const end = text_.data() + text_.size();
    int32_t integer = 0;
    float real = 0;
    const auto as_integer = std::from_chars(begin, end, integer);
    const auto as_real = std::from_chars(begin, end, real);
    const bool is_real = as_real.ptr > as_integer.ptr;
    const auto [stop, error] = is_real ? as_real : as_integer;
    if (error == std::errc::result_out_of_range) {
      throw ExpressionError(start, is_real ? "the number does not fit in f32"
                                           : "the integer does not fit in 32 bits");
    }
    at_ += stop - begin;
    if (is_real && text_.substr(at_).starts_with('f')) ++at_;
    if (error != std::errc() || (at_ < text_.size() && is_word(text_[at_]))) {
      throw ExpressionError(start, "malformed number");
    }
    if (!is_real && *begin == '0' && integer != 0) {
      throw ExpressionError(start, "a leading zero means octal in C; remove it");
    }
    return tree_.leaf({.kind = is_real ? Kind::real : Kind::integer,
                       .value = is_real ? double{real} : static_cast<double>(integer)},
                      start);
  }

  std::string_view word() {
    const std::string_view text = rest();
    const size_t length = std::ranges::find_if_not(text, is_word) - text.begin();
    at_ += length;
    return text.substr(0, length);
  }

  Term name(int depth) {
    const size_t start = at_;
    const std::string_view name = word();
    if (const auto it = std::ranges::find(params_, name, &Param::name); it != params_.end()) {
      return param(static_cast<int>(it - params_.begin()), start, depth);
    }
    if (const auto it = std::ranges::find(definitions_, name, &Definition::name);
        it != definitions_.end()) {
      return {defined(*it, start, depth), start};
    }
    if (const auto* it = std::ranges::find(kBuiltins, name, &Builtin::name);
        it != kBuiltins.end()) {
      if (it->arity > 0) return it->op == Op::size ? size(start) : call(*it, start, depth);
      return tree_.leaf({.op = it->op, .kind = it->kind, .value = it->value}, start);
    }
    std::string known;
    for (const Builtin& builtin : kBuiltins) known += fmt::format(" {}", builtin.name);
    for (const Param& param : params_) known += " " + param.name;
    for (const Definition& definition : definitions_) known += " " + definition.name;
    throw ExpressionError(start, fmt::format("unknown name '{}'; declare it under [params], or "
                                             "use one of:{}",
                                             name, known));
  }

  /// Parses a definition at its first use. Later uses share that node.
  int defined(const Definition& definition, size_t start, int depth) {
    constexpr int kUnfinished = -1;
    const auto [entry, is_new] = defined_.try_emplace(definition.name, kUnfinished);
    if (!is_new && entry->second == kUnfinished)
      throw ExpressionError(start, fmt::format("'{}' is defined by itself", definition.name));
    try {
      if (is_new) entry->second = whole(definition.text, depth + 1).node;
    } catch (ExpressionError& error) {
      if (error.definition.empty()) error.definition = definition.name;
      throw;
    }
    return entry->second;
  }

  Term call(const Builtin& function, size_t start, int depth) {
    expect("(");
    std::vector<Term> x = {conditional(depth + 1)};
    while (accept(",")) x.push_back(conditional(depth + 1));
    expect(")");
    if (x.size() != function.arity) {
      throw ExpressionError(
          start, fmt::format("{}() takes {} argument{}, not {}", function.name, function.arity,
                             function.arity == 1 ? "" : "s", x.size()));
    }
    if (function.form == Form::cast) return tree_.cast({x[0].node, start}, function.kind);
    // In this order, a value that equals a limit keeps its derivative.
    if (function.form == Form::clamp) x = {x[2], tree_.apply(Op::max, {x[1], x[0]}, start)};
    return tree_.apply(function.op, x, start);
  }

  Term size(size_t start) {
    expect("(");
    const auto array = std::ranges::find(params_, word(), &Param::name);
    const std::string_view axis = accept(",") ? word() : "";
    if (array == params_.end() || axis.size() != 1 || axis[0] - '0' >= array->rank || !accept(")"))
      throw ExpressionError(start, "size() takes an array param and one of its axes: size(x, 0)");
    return tree_.leaf({.op = Op::size,
                       .value = static_cast<double>(axis[0] - '0'),
                       .param = static_cast<int>(array - params_.begin())},
                      start);
  }

  Term param(int index, size_t start, int depth) {
    const Param& param = params_[index];
    std::vector<Term> subscripts;
    while (accept("[")) {
      subscripts.push_back(conditional(depth + 1));
      expect("]");
    }
    if (std::ssize(subscripts) != param.rank) {
      constexpr std::array kUsage = {
          "is not an array, so it takes no index", "is an array, and takes one index: x[i]",
          "is a table, and takes two indices: x[i][j]", "takes three indices: x[h][i][j]",
          "takes four indices: x[b][h][i][j]"};
      throw ExpressionError(start, fmt::format("'{}' {}", param.name, kUsage.at(param.rank)));
    }
    if (param.rank > 0) return tree_.element(index, param, subscripts, start);
    return tree_.leaf({.op = Op::param, .kind = param.kind, .param = index}, start);
  }

  /// Skips white space and returns what is left.
  std::string_view rest() {
    at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size());
    return text_.substr(at_);
  }

  bool accept(std::string_view token) {
    if (!rest().starts_with(token)) return false;
    at_ += token.size();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail_expecting(fmt::format("'{}'", token));
  }

  [[noreturn]] void fail_expecting(std::string_view what) {
    const std::string_view found = rest().substr(0, rest().find_first_of(" \t\r\n"));
    throw ExpressionError(at_, found.empty()
                                   ? fmt::format("expected {}, but the expression ends", what)
                                   : fmt::format("expected {}, but found '{}'", what, found));
  }

  std::span<const Param> params_;
  std::span<const Definition> definitions_;
  std::map<std::string_view, int> defined_;
  std::string_view text_;
  size_t at_ = 0;
  TreeBuilder tree_;
};

}  // namespace

Expression parse_expression(std::string_view text, std::span<const Param> params,
                            std::optional<Kind> result, std::span<const Definition> definitions) {
  return Parser(params, definitions).parse(text, result);
}

bool is_reserved(std::string_view name) {
  return std::ranges::count(std::span(kBuiltins).first(kReservedCount), name, &Builtin::name) > 0;
}

}  // namespace attnc::dsl
