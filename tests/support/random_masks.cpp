#include "tests/support/random_masks.h"

#include <fmt/format.h>

#include <cmath>

#include "runtime/base/range.h"

namespace attnc::test {
namespace {

class RandomExpression {
 public:
  RandomExpression(Memory& memory, bool inexact) : m_(memory), inexact_(inexact) {}

  std::string condition(int depth) {
    if (depth > 1 && m_.chance(0.4))
      return m_.chance(0.2) ? "!" + condition(depth - 1)
                            : join(&RandomExpression::condition, depth, {"&&", "||"});
    if (m_.chance(0.3)) return join(&RandomExpression::real, depth, {"<", ">="});
    return join(&RandomExpression::integer, depth, {"<", "<=", ">", "==", "!="});
  }

 private:
  using Rule = std::string (RandomExpression::*)(int);

  std::string join(Rule rule, int depth, std::initializer_list<const char*> operators) {
    const std::string left = (this->*rule)(depth - 1);
    const std::string right = (this->*rule)(depth - 1);
    const std::string_view op = m_.pick(operators);
    return op.starts_with('m') ? fmt::format("{}({}, {})", op, left, right)
                               : fmt::format("({} {} {})", left, op, right);
  }

  std::string integer(int depth) {
    if (depth == 0 || m_.chance(0.2))
      return m_.pick({"q", "q", "k", "k", "k", "h", "b", "n", "37", "doc[q]", "doc[k]", "big",
                      "row", "kv_length"});
    const std::string x = integer(depth - 1);
    switch (m_.pick(0, 9)) {
      case 0: return fmt::format("{}({})", m_.pick({"abs", "-", "~"}), x);
      case 1: return fmt::format("doc[{}]", x);
      case 2:
        return fmt::format("({} {})", x,
                           m_.pick({"/ 50", "% 90", "/ n", "% n", "/ -70", "% -110", "/ zero",
                                    "% (k - 99)", "/ (q - 120)"}));
      case 3: return fmt::format("({} < 150 ? {} : 37)", m_.pick({"q", "k"}), x);
      case 4:
        return fmt::format(
            "({} {})", x,
            m_.pick({">> 5", "<< 3", "& -64", "/ 32", "% 128", "<< k / 9", ">> q / 8"}));
      case 5: return join(&RandomExpression::integer, depth, {"&", "|", "^"});
      default: return join(&RandomExpression::integer, depth, {"+", "-", "-", "*", "min", "max"});
    }
  }

  std::string real(int depth) {
    if (depth == 0)
      return m_.pick({"(q * x)", "(k * x)", "(k - 99.5)", "table[h][k]", "table[b][q]", "2.0"});
    if (m_.chance(0.5))
      return join(&RandomExpression::real, depth, {"+", "-", "*", "/", "min", "max"});
    const char* function =
        inexact_ ? m_.pick({"exp", "exp2", "log", "log2", "tanh", "sigmoid", "sin", "cos"})
                 : m_.pick({"abs", "sqrt", "floor", "-", "int"});
    if (inexact_ && m_.chance(0.2))
      return fmt::format("pow({}, {})", real(depth - 1), m_.pick({"x", "-1", "(q * x)"}));
    return fmt::format("{}({})", function, real(depth - 1));
  }

  Memory& m_;
  bool inexact_;
};

}  // namespace

RandomMasks::RandomMasks(Memory& memory, bool inexact) : spec("mask = '") {
  for (int i = 0; i < kCount; ++i) {
    spec += fmt::format("which == {} ? {} : ", i,
                        masks.emplace_back(RandomExpression(memory, inexact).condition(3)));
  }
  spec +=
      "true'\n[params]\nwhich = 0\nn = 64\nzero = 0\nbig = 2147483600\nx = 0.125\ndoc = "
      "'i32[]'\ntable = 'f32[][]'";
}

runtime::ParamBlock RandomMasks::params_for(const attnc_library& library, Memory& memory) {
  std::vector<int32_t> doc(kLength - 20);
  std::vector<float> table(2 * kLength);
  for (size_t i = 0; i < doc.size(); ++i) doc[i] = runtime::i32(i / 70 * 45);
  for (size_t i = 0; i < table.size(); ++i) table[i] = (static_cast<float>(i % 330) / 16) - 5;
  table[77] = NAN;
  table[kLength + 200] = INFINITY;
  runtime::ParamBlock params(library);
  params.set(*params.find("doc"), attnc_i32_array{memory.copy(doc), {kLength - 20}});
  params.set(*params.find("table"), attnc_f32_array{memory.copy(table), {2, kLength}});
  return params;
}

}  // namespace attnc::test
