#include "tests/emulator/program.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>

namespace attnc::emulator {
namespace {

std::optional<Type> type_named(std::string_view name) {
  static constexpr std::array<std::pair<std::string_view, int>, 18> kTypes = {{{"pred", 1},
                                                                               {"b8", 8},
                                                                               {"u8", 8},
                                                                               {"s8", 8},
                                                                               {"b16", 16},
                                                                               {"u16", 16},
                                                                               {"s16", 16},
                                                                               {"f16", 16},
                                                                               {"bf16", 16},
                                                                               {"b32", 32},
                                                                               {"u32", 32},
                                                                               {"s32", 32},
                                                                               {"f32", 32},
                                                                               {"f16x2", 32},
                                                                               {"bf16x2", 32},
                                                                               {"b64", 64},
                                                                               {"u64", 64},
                                                                               {"s64", 64}}};
  for (const auto& [known, bits] : kTypes) {
    if (name != known) continue;
    const bool is_signed = name.starts_with('s');
    return Type{known, bits, ~uint64_t{0} >> (64 - bits), is_signed ? uint64_t{1} << (bits - 1) : 0,
                is_signed ? 0 : uint64_t{1} << 63};
  }
  return std::nullopt;
}

/// Splits PTX into punctuation marks and words. A word keeps its dots and its sign.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { take(); }

  std::string_view peek() const { return next_; }
  bool is_label() const { return rest_.starts_with(':'); }
  int line() const { return line_; }

  std::string_view take() {
    skip_blanks();
    const auto in_word = [](unsigned char c) {
      return std::isalnum(c) != 0 ||
             std::string_view("_$%.-").find(static_cast<char>(c)) != std::string_view::npos;
    };
    size_t word = 0;
    while (word < rest_.size() && (in_word(rest_[word]) || rest_.substr(word, 2) == "::"))
      word += rest_[word] == ':' ? 2 : 1;
    const std::string_view token = rest_.substr(0, std::max<size_t>(word, 1));
    rest_.remove_prefix(token.size());
    return std::exchange(next_, token);
  }

  bool accept(std::string_view token) { return next_ == token && !take().empty(); }

  void skip_past(std::string_view token) {
    while (!accept(token)) {
      if (take().empty()) throw Fault("'" + std::string(token) + "' is missing");
    }
  }

  void skip_line() {
    for (const int current = line_; line_ == current && !next_.empty();) take();
  }

 private:
  void skip_blanks() {
    while (!rest_.empty()) {
      if (rest_.starts_with("//")) {
        rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
      } else if (std::isspace(static_cast<unsigned char>(rest_.front())) != 0) {
        line_ += rest_.front() == '\n' ? 1 : 0;
        rest_.remove_prefix(1);
      } else {
        return;
      }
    }
  }

  std::string_view rest_, next_;
  int line_ = 1;
};

uint64_t number(std::string_view token) {
  const std::string text(token);
  return text.starts_with("0f") ? std::stoull(text.substr(2), nullptr, 16)
                                : std::stoull(text, nullptr, 0);
}

class Parser {
 public:
  Parser(std::string_view ptx, Program& program) : in_(ptx), program_(program) {}

  void parse() {
    try {
      header();
      body();
    } catch (const std::exception& error) {
      throw Fault("line " + std::to_string(in_.line()) + ": " + error.what());
    }
    for (const auto& [index, label] : jumps_)
      program_.instructions[index].target = labels_.at(label);
  }

 private:
  void header() {
    while (!in_.accept(".entry")) {
      const std::string_view word = in_.take();
      if (word.empty()) throw Fault("there is no kernel");
      if (word == ".target") {
        program_.is_specific = in_.peek().ends_with('a');
        program_.capability = static_cast<int>(number(in_.take().substr(3)));
      }
      if (word == ".func" || word == ".shared") throw Fault(std::string(word) + " is not emulated");
      if (word == ".extern" && in_.accept(".shared")) {
        in_.skip_past(".b8");
        rows_[in_.take()] = Program::kSharedBase;
      }
    }
    program_.name = in_.take();
    for (in_.skip_past("("); in_.accept(".param"); in_.take()) {
      int bytes = type_named(in_.take().substr(1)).value_or(Type{}).bits / 8;
      std::string_view name;
      while (in_.peek() != "," && in_.peek() != ")" && in_.peek() != "[") name = in_.take();
      if (in_.accept("[")) {
        bytes = static_cast<int>(number(in_.take()));
        in_.skip_past("]");
      }
      program_.parameters.push_back({rows_[name] = program_.rows++, bytes});
    }
    if (in_.accept(".reqntid")) program_.required_threads = static_cast<int>(number(in_.take()));
    in_.skip_past("{");
  }

  void body() {
    for (int depth = 1; depth > 0;) {
      if (in_.accept("{")) {
        ++depth;
      } else if (in_.accept("}")) {
        --depth;
      } else if (in_.peek() == ".loc") {
        in_.skip_line();
      } else if (in_.accept(".pragma")) {
        in_.skip_past(";");
      } else if (in_.accept(".reg")) {
        in_.take();
        rows_.try_emplace(in_.take(), program_.rows++);
        in_.skip_past(";");
      } else if (in_.is_label()) {
        labels_[in_.take()] = static_cast<int>(program_.instructions.size());
        in_.skip_past(":");
      } else {
        program_.instructions.push_back(instruction());
      }
    }
  }

  Instruction instruction() {
    Instruction made = {.line = in_.line()};
    if (in_.accept("@")) {
      made.negated = in_.accept("!");
      made.guard = row_of(in_.take());
    }
    const std::string mnemonic(in_.take());
    if (mnemonic == "bra" || mnemonic == "bra.uni") {
      made.flow = Flow::branch;
      // Inline assembly reuses its labels, and jumps back to the nearest.
      if (const auto known = labels_.find(in_.peek()); known != labels_.end()) {
        made.target = known->second;
      } else {
        jumps_.emplace_back(program_.instructions.size(), in_.peek());
      }
      in_.skip_past(";");
      return made;
    }
    operands(made);
    if (!decode(mnemonic, made)) throw Fault(mnemonic + " is not emulated");
    return made;
  }

  void operands(Instruction& made) {
    for (int position = 0, addresses = 0; !in_.accept(";"); in_.accept(","), ++position) {
      const int before = made.operand_count;
      const auto add = [&] {
        made.operands.push_back(row_of(in_.take()));
        ++made.operand_count;
      };
      const auto add_vector = [&] {
        for (; !in_.accept("}"); in_.accept(",")) add();
      };
      if (in_.accept("{")) {
        add_vector();
      } else if (in_.accept("[")) {
        add();
        made.offsets.at(addresses++) =
            in_.accept("+") ? static_cast<int64_t>(number(in_.take())) : 0;
        if (in_.accept(",") && in_.accept("{")) add_vector();
        in_.skip_past("]");
      } else {
        add();
        if (in_.accept("|")) add();
      }
      if (position < 2)
        (position == 0 ? made.first_vector : made.second_vector) = made.operand_count - before;
    }
    // An action may read four operands, whatever its instruction has.
    made.operands.resize(std::max(made.operand_count, 4), Program::kDiscard);
  }

  bool decode(std::string name, Instruction& made) {
    made.action = barrier_action(name);
    if (name == "ret" || made.action) {
      made.flow = name == "ret" ? Flow::exit : Flow::barrier;
      return true;
    }
    const std::string whole = name;
    while (const auto type = type_named(name.substr(name.rfind('.') + 1))) {
      if (made.source.bits == 0) made.source = *type;
      made.type = *type;
      name.erase(name.rfind('.'));
    }
    made.action = product_action(whole, made);
    program_.has_products = program_.has_products || made.action;
    if (!made.action) made.action = collective_action(whole);
    if (made.action) made.flow = Flow::collective;
    if (!made.action && program_.capability >= 90) made.action = hopper_action(name);
    if (!made.action) made.action = memory_action(name, made);
    if (!made.action) made.action = arithmetic_action(name, made);
    return made.action != nullptr;
  }

  int constant(uint64_t value) {
    const auto [entry, is_new] = constants_.try_emplace(value, program_.rows);
    if (is_new) program_.constants.emplace_back(program_.rows++, value);
    return entry->second;
  }

  int row_of(std::string_view token) {
    if (const auto found = rows_.find(token); found != rows_.end()) return found->second;
    const char last = token.empty() ? ' ' : token.back();
    if (token.starts_with('%') && std::isdigit(last) != 0) return rows_[token] = program_.rows++;
    if (token.find_first_of("-0123456789") == 0) return constant(number(token));
    throw Fault("'" + std::string(token) + "' is not known");
  }

  Tokens in_;
  Program& program_;
  std::unordered_map<std::string_view, int> rows_ = {{"_", Program::kDiscard},
                                                     {"%tid.x", Program::kThread},
                                                     {"%ctaid.x", Program::kBlockX},
                                                     {"%ctaid.y", Program::kBlockY},
                                                     {"%ctaid.z", Program::kBlockZ}};
  std::map<uint64_t, int> constants_;
  std::unordered_map<std::string_view, int> labels_;
  std::vector<std::pair<size_t, std::string_view>> jumps_;
};

}  // namespace

Program::Program(std::string_view ptx) { Parser(ptx, *this).parse(); }

}  // namespace attnc::emulator
