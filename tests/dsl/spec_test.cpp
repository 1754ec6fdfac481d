// Reading specs and their expressions, and where the errors point.
#include "dsl/language/spec.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tools/reference/evaluate.h"

namespace attnc::dsl {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

Spec parse(const std::string& text) { return parse_spec({"a.toml", text}); }

std::string error_in(const std::string& text) {
  try {
    parse(text);
  } catch (const SourceError& error) {
    return error.what();
  }
  return "no error";
}

std::string with(const std::string& line) {
  return "name = 'a'\nhead_dim = 64\n" + line +
         "\n[params]\nn = 3\nx = 0.5\non = true\ndoc = 'i32[]'\n";
}

std::string error_in_mask(const std::string& mask) {
  return error_in(with("mask = '" + mask + "'"));
}

double value_of(const std::string& score) {
  const Spec spec = parse(with("score = '" + score + "'"));
  return reference::evaluate(spec.score, spec, nullptr,
                             {.score = 1.5, .batch = 2, .head = 3, .query = 10, .key = 4});
}

TEST(Spec, OnlyTheNameAndTheHeadDimensionAreRequired) {
  const Spec spec = parse("name = 'a'\nhead_dim = 72");
  EXPECT_THAT(spec.heads, ElementsAre(HeadShape{72, 72}));
  EXPECT_THAT(spec.dtypes, ElementsAre(DType::f32));
  EXPECT_TRUE(spec.score.empty() && spec.mask.empty());
}

TEST(Spec, ListsPairUpAndParamsKeepTheirOrder) {
  const Spec spec = parse(
      "name = 'a'\nhead_dim = [192, 64]\nvalue_dim = [128, 64]\ndtype = ['BF16', 'float32']\n"
      "cache_dtype = 'i8'\n[params]\nz = 1\na = 'f32[][]'");
  EXPECT_THAT(spec.heads, ElementsAre(HeadShape{64, 64}, HeadShape{192, 128}));
  EXPECT_THAT(spec.cache_dtypes, ElementsAre(DType::f32, DType::bf16, DType::i8));
  EXPECT_EQ(spec.params.at(0).name, "z");
  EXPECT_EQ(spec.params.at(1).rank, 2);
}

TEST(Spec, AByteOrderMarkAndCrlfChangeNothing) {
  EXPECT_EQ(parse("\xEF\xBB\xBFname = 'a'\r\nhead_dim = 64\r\n").name, "a");
  EXPECT_EQ(error_in("\xEF\xBB\xBFname = 'a'\r\nhead_dim = 64\r\nmask = '''\r\nk <\r\n  z'''\r\n"),
            error_in("name = 'a'\nhead_dim = 64\nmask = '''\nk <\n  z'''\n"));
  EXPECT_THAT(error_in("\xFF\xFEn"), HasSubstr("UTF-16"));
}

TEST(Spec, APastedCharacterThatLooksLikeAsciiIsNamed) {
  const std::map<std::string, std::string> places = {
      {"mask = 'q \u2013 k < 4'", "3:11"},  {"mask = 'k <=\u00A0q'", "3:13"},
      {"mask = \u201Ck <= q\u201D", "3:8"}, {"mask =\u00A0'k <= q'", "3:7"},
      {"mask\u00A0= 'k <= q'", "3:5"},
  };
  for (const auto& [line, place] : places) {
    EXPECT_THAT(error_in("name = 'a'  # caf\u00E9\nhead_dim = 64\n" + line),
                StartsWith("a.toml:" + place + ": error: this character is not ASCII"));
  }
}

TEST(Spec, ErrorsAreLocated) {
  EXPECT_THAT(error_in("name = 'a'\n  head_dims = 64"),
              StartsWith("a.toml:2:3: error: unknown key 'head_dims'"));
  EXPECT_THAT(error_in("name = 'a'"), HasSubstr("'head_dim' is required"));
  EXPECT_THAT(error_in("name = 'a'\nhead_dim = [64, 577]"),
              StartsWith("a.toml:2:17: error: a dimension must be"));
  EXPECT_THAT(error_in("name = 'a'\nhead_dim = 6.5"),
              StartsWith("a.toml:2:12: error: a dimension must be"));
  EXPECT_THAT(error_in("name = 'a'\nhead_dim = [1,"), StartsWith("a.toml:2:"));
  EXPECT_THAT(error_in("name = 'a; b'\nhead_dim = 1"),
              StartsWith("a.toml:1:8: error: the name must be"));
  EXPECT_THAT(error_in(with("dtype = 'i8'")), StartsWith("a.toml:3:9: error: 'i8' is not a dtype"));
  EXPECT_THAT(error_in(with("value_dim = [1, 2]")), HasSubstr("they pair up"));
  EXPECT_THAT(error_in(with("") + "class = 1"),
              StartsWith("a.toml:9:1: error: 'class' is reserved"));
  EXPECT_THAT(error_in(with("") + "q = 1"), HasSubstr("'q' is reserved"));
  EXPECT_THAT(error_in(with("") + "big = 3000000000"), HasSubstr("32 bits"));
  EXPECT_THAT(error_in(with("") + "mask = 'k < q'"), HasSubstr("move it above"));
}

TEST(Spec, MalformedTomlIsAnErrorAndNoCrash) {
  EXPECT_THAT(error_in("[=]"), StartsWith("a.toml:1:2: error:"));
  EXPECT_THAT(error_in("name = 'a' # café\né = 1"), StartsWith("a.toml:2:1: error:"));
  EXPECT_EQ(parse("name = 'a' # caf\xE9\nhead_dim = 8").name, "a");
  std::string key = "a";
  for (int dots = 0; dots < 4096; ++dots) key += ".a";
  EXPECT_THAT(error_in(key + " = 1"), HasSubstr("unknown key 'a'"));
  EXPECT_THAT(error_in(key + ".a = 1"), HasSubstr("limit of 4096 dots"));
}

TEST(Spec, BackwardIsAFlag) {
  EXPECT_TRUE(parse(with("backward = true")).backward);
  EXPECT_FALSE(parse(with("")).backward);
  EXPECT_THAT(error_in(with("backward = 'yes'")), HasSubstr("true or false"));
  EXPECT_THAT(error_in(with("") + "backward = true"), HasSubstr("move it above"));
}

TEST(Expression, AnErrorHasACaret) {
  const std::string error = error_in_mask("q - k < spam");
  EXPECT_THAT(error, StartsWith("a.toml:3:17: error: unknown name 'spam'"));
  EXPECT_THAT(error, testing::EndsWith("\n  mask = 'q - k < spam'\n                  ^"));
}

TEST(Expression, ColumnsCountTheFileAndNotTheString) {
  EXPECT_THAT(error_in(with(R"(mask = "k\t<\u0020z")")), StartsWith("a.toml:3:19:"));
  EXPECT_THAT(error_in(with("mask = \"\"\"\nk < q && \\\n   z\"\"\"")), StartsWith("a.toml:5:4:"));
}

TEST(Expression, TypeErrors) {
  EXPECT_THAT(error_in_mask("q - k"), StartsWith("a.toml:3:9: error: expected a condition"));
  EXPECT_THAT(error_in_mask("on && n"), StartsWith("a.toml:3:15: error: expected a condition"));
  EXPECT_THAT(error_in(with("score = 'k < q'")), HasSubstr("expected a number"));
  EXPECT_THAT(error_in_mask("0 <= q - k < n"), HasSubstr("a < b && b < c"));
  EXPECT_THAT(error_in_mask("q % x == 0"), HasSubstr("'%' needs integers"));
  EXPECT_THAT(error_in_mask("doc[x] == 0"), HasSubstr("an index must be an integer"));
  EXPECT_THAT(error_in_mask("doc == 0"), HasSubstr("'doc' is an array"));
  EXPECT_THAT(error_in_mask("n[0] == 0"), HasSubstr("'n' is not an array"));
  EXPECT_THAT(error_in_mask("min(q) < 1"), HasSubstr("takes 2 arguments, not 1"));
  EXPECT_EQ(error_in_mask("doc[min(floor(x) + 1, n)] == 0"), "no error");
}

TEST(Expression, SyntaxErrors) {
  EXPECT_THAT(error_in_mask(""), HasSubstr("expected a value, but the expression ends"));
  EXPECT_THAT(error_in_mask("(k < q"), HasSubstr("expected ')'"));
  EXPECT_THAT(error_in_mask("k = q"), HasSubstr("expected an operator, but found '='"));
  EXPECT_THAT(error_in_mask("k < 1x"), HasSubstr("malformed number"));
  EXPECT_THAT(error_in_mask("k < 010"), HasSubstr("octal"));
  EXPECT_THAT(error_in_mask("k < 2147483648"), HasSubstr("does not fit"));
  EXPECT_THAT(error_in_mask("k < 1e39"), HasSubstr("does not fit"));
}

TEST(Expression, DivisionByAConstantZero) {
  EXPECT_THAT(error_in_mask("q / 0 < 1"), StartsWith("a.toml:3:13: error: division by zero"));
  EXPECT_THAT(error_in_mask("q % (2 - 1 * 2) < 1"), HasSubstr("division by zero"));
  EXPECT_THAT(error_in_mask("x / 0.0 < 1"), HasSubstr("division by zero"));
  EXPECT_THAT(error_in_mask("q / (1 / 2) < 1"), HasSubstr("division by zero"));
}

TEST(Expression, Limits) {
  const auto nested = [](size_t depth) {
    return std::string(depth, '(') + "on" + std::string(depth, ')');
  };
  EXPECT_EQ(error_in_mask(nested(64)), "no error");
  EXPECT_THAT(error_in_mask(nested(65)), HasSubstr("limit of 64"));
  EXPECT_THAT(error_in_mask(std::string(100000, '!')), HasSubstr("limit of 64"));
  std::string chain = "on";
  for (int i = 0; i < 10000; ++i) chain += " && on";
  EXPECT_THAT(error_in_mask(chain), HasSubstr("limit of 2048"));
}

TEST(Expression, PrecedenceAndArithmetic) {
  EXPECT_EQ(value_of("q - k - h * b + s"), 1.5);
  EXPECT_EQ(value_of("-7 / 2 * 10 + 7 / -2"), -44);
  EXPECT_EQ(value_of("-7 % 3 * 10 + 7 % -3"), 18);
  EXPECT_EQ(value_of("7 / 2.0f + .5 + 1e1"), 14);
  EXPECT_EQ(value_of("q / (n - 3) + q % (n - 3)"), 0);
  EXPECT_EQ(value_of("on || k > q && false ? 1 : 2"), 1);
  EXPECT_EQ(value_of("k >= q ? 1 : k != 4 ? 2 : 3"), 3);
  EXPECT_EQ(value_of("x * (k < q) + floor(2.5) / 4"), 1);
  EXPECT_EQ(value_of("2147483647 + q < 0 ? 1 : 0"), 1);
}

TEST(Expression, BitsCastsAndFunctions) {
  EXPECT_EQ(value_of("1 | 6 ^ 12 & 7 << 1 + 0"), 11);
  EXPECT_EQ(value_of("(-9 >> 1) * 100 + (~5 << 32) + (-9 >> -1)"), -501);
  EXPECT_EQ(value_of("(k < q) ^ (q < k) & on ? 1 : 0"), 1);
  EXPECT_EQ(value_of("int(-2.7) * 10 + float(7) / 2 + bool(0.1)"), -15.5);
  EXPECT_EQ(value_of("clamp(9, 1, 4) * 10 + clamp(-1.5, 0, 4) + pow(-2, 5) + log2(8192)"), 21);
  EXPECT_THAT(error_in_mask("k & 1 == 0"), HasSubstr("(a & b) == c"));
  EXPECT_THAT(error_in_mask("(x | 1) == 0"), HasSubstr("this is real"));
  EXPECT_THAT(error_in_mask("size(doc, 1) > 0"), HasSubstr("one of its axes"));
  EXPECT_THAT(error_in_mask("size(n, 0) > 0"), HasSubstr("an array param"));
  EXPECT_THAT(error_in_mask("q / int(0.5) > 0"), HasSubstr("division by zero"));
}

TEST(Expression, AParamHidesAFunctionThatCameLater) {
  const Spec spec = parse(
      "name = 'a'\nhead_dim = 8\nscore = 'row * pow + inf'\n[params]\nrow = 2\npow = 3\ninf = 4");
  EXPECT_EQ(reference::evaluate(spec.score, spec, nullptr, {}), 10);
}

TEST(Expression, Definitions) {
  const std::string start = "name = 'a'\nhead_dim = 8\nscore = 'd30'\n[let]\n";
  std::string doubling = "d0 = 'float(q - k)'\n";
  for (int n = 30; n > 0; --n)
    doubling += "d" + std::to_string(n) + " = 'd" + std::to_string(n - 1) + " + d" +
                std::to_string(n - 1) + "'\n";
  const Spec spec = parse(start + doubling);
  EXPECT_EQ(spec.score.size(), 34);
  EXPECT_EQ(reference::evaluate(spec.score, spec, nullptr, {.query = 3, .key = 2}), 1 << 30);
  EXPECT_THAT(error_in(start + "d30 = '1 + e'\ne = 'd30'"), HasSubstr("is defined by itself"));
  EXPECT_THAT(error_in(start + "d30 = 'e'\ne = '1 + z'"),
              StartsWith("a.toml:6:10: error: unknown name"));
  EXPECT_THAT(error_in(start + "d30 = '1'\nunused = '1 +'"), StartsWith("a.toml:6:"));
  EXPECT_THAT(error_in(start + "mask = 'k < q'"), HasSubstr("move it above"));
  EXPECT_THAT(error_in(start + "d30 = '1'\n[params]\nd30 = 1"), HasSubstr("is also a param"));
  EXPECT_THAT(error_in(with("minus_inf_hides = true")), HasSubstr("needs a 'score'"));
}

}  // namespace
}  // namespace attnc::dsl
