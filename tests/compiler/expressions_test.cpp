// Generated score and mask code, and block skipping, on random expressions.
#include <fmt/core.h>

#include <cfloat>
#include <cmath>
#include <cstring>

#include "runtime/dispatch.h"
#include "runtime/param_block.h"
#include "tests/support/tester.h"
#include "tools/measure/loaded_library.h"
#include "tools/reference/attention.h"
#include "tools/reference/evaluate.h"

namespace attnc::test {
namespace {

ATTNC_ON(Expressions, ATTNC_CPUS);

constexpr int64_t kLength = 300;

class RandomExpression {
 public:
  /// Without `inexact` functions, the reference gets every condition exactly as the kernels do.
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
      return m_.pick({"q", "q", "k", "k", "k", "h", "b", "n", "37", "doc[q]", "doc[k]", "big"});
    const std::string x = integer(depth - 1);
    switch (m_.pick(0, 7)) {
      case 0: return fmt::format("{}({})", m_.pick({"abs", "-"}), x);
      case 1: return fmt::format("doc[{}]", x);
      case 2:
        return fmt::format("({} {})", x,
                           m_.pick({"/ 50", "% 90", "/ n", "% n", "/ -70", "% -110", "/ zero",
                                    "% (k - 99)", "/ (q - 120)"}));
      case 3: return fmt::format("({} < 150 ? {} : 37)", m_.pick({"q", "k"}), x);
      default: return join(&RandomExpression::integer, depth, {"+", "-", "-", "*", "min", "max"});
    }
  }

  std::string real(int depth) {
    if (depth == 0)
      return m_.pick({"(q * x)", "(k * x)", "(k - 99.5)", "table[h][k]", "table[b][q]", "2.0"});
    if (m_.chance(0.5))
      return join(&RandomExpression::real, depth, {"+", "-", "*", "/", "min", "max"});
    const char* function =
        inexact_ ? m_.pick({"exp", "exp2", "log", "tanh"}) : m_.pick({"abs", "sqrt", "floor", "-"});
    return fmt::format("{}({})", function, real(depth - 1));
  }

  Memory& m_;
  bool inexact_;
};

tools::LoadedLibrary compile(const std::string& text, const char* target) {
  return tools::LoadedLibrary(dsl::parse_spec({"test", "name = 'test'\nhead_dim = 'any'\n" + text}),
                              {.targets = compiler::parse_targets({target})});
}

/// A copy of a library whose interval analysis is replaced by "I cannot tell".
struct WithoutSkipping {
  explicit WithoutSkipping(const attnc_library& original)
      : kernels(*original.targets), library(original) {
    kernels.classify = [](const abi::ClassifyArgs* args) {
      return *args->visibility = abi::kMixed;
    };
    library.targets = &kernels;
  }

  abi::TargetKernels kernels;
  attnc_library library;
};

abi::Visibility classify(const attnc_library& library, const void* params, runtime::Range q,
                         runtime::Range k) {
  using runtime::i32;
  int32_t visibility = -1;
  runtime::call(library.targets->classify, {params, &visibility, 0, 0, 0, i32(q.begin),
                                            i32(q.last()), i32(k.begin), i32(k.last())});
  return static_cast<abi::Visibility>(visibility);
}

TEST_P(Expressions, SkippingNeverChangesAResult) {
  constexpr int kMasksPerLibrary = 12;
  int decided = 0;
  for (uint32_t seed = 0; seed < 4; ++seed) {
    memory = Memory(seed + (std::strlen(GetParam()) * 100) + GetParam()[0]);
    const bool inexact = seed == 0;
    std::vector<std::string> masks;
    std::string all;
    for (int i = 0; i < kMasksPerLibrary; ++i) {
      all += fmt::format("which == {} ? {} : ", i,
                         masks.emplace_back(RandomExpression(memory, inexact).condition(3)));
    }
    const auto library = compile(
        fmt::format("mask = '{} true'\n[params]\nwhich = 0\nn = 64\nzero = 0\nbig = 2147483600\n"
                    "x = 0.125\ndoc = 'i32[]'\ntable = 'f32[][]'",
                    all),
        GetParam());
    const WithoutSkipping plain(library.table());

    std::vector<int32_t> doc(kLength - 20);
    std::vector<float> table(2 * kLength);
    for (size_t i = 0; i < doc.size(); ++i) doc[i] = runtime::i32(i / 70 * 45);
    for (size_t i = 0; i < table.size(); ++i) table[i] = (static_cast<float>(i % 330) / 16) - 5;
    table[77] = NAN;
    table[kLength + 200] = INFINITY;
    runtime::ParamBlock params(library.table());
    params.set(*params.find("doc"), attnc_i32_array{memory.copy(doc), {kLength - 20}});
    params.set(*params.find("table"), attnc_f32_array{memory.copy(table), {2, kLength}});

    AttentionArgs args = make_args(
        memory, {.batch = 2, .heads = 2, .kv_heads = 1, .q = 170, .kv = kLength, .dim = 2});
    args.q_offsets = memory.copy<int32_t>({-30, 140});
    params.attach(args);
    for (int32_t which = 0; which < kMasksPerLibrary; ++which) {
      params.set(*params.find("which"), which);
      options.library = &plain.library;
      run(args, options);
      const std::vector<double> unskipped = values_of(args.out);
      options.library = &library.table();
      inexact ? run(args, options)
              : [&] { EXPECT_TRUE(matches_reference(args, library.spec())) << masks[which]; }();
      EXPECT_THAT(values_of(args.out), testing::Pointwise(testing::DoubleNear(1e-6), unskipped))
          << masks[which];
      decided +=
          classify(library.table(), args.params, {200, 220}, {16, 48}) != abi::kMixed ? 1 : 0;
    }
  }
  EXPECT_GT(decided, 2 * kMasksPerLibrary)
      << "the analysis decides too little for this test to mean much";
}

TEST_P(Expressions, WindowsAndDocumentsAreSkipped) {
  const auto library = compile(
      "mask = 'k <= q && q - k < 512 && doc[q] == doc[k]'\n[params]\ndoc = 'i32[]'", GetParam());
  std::vector<int32_t> doc(4096, 0);
  std::fill(doc.begin() + 2000, doc.end(), 1);
  const attnc_i32_array params = {doc.data(), {4096}};
  EXPECT_EQ(classify(library.table(), &params, {1000, 1048}, {1048, 1100}), abi::kHidden);
  EXPECT_EQ(classify(library.table(), &params, {1000, 1048}, {400, 489}), abi::kHidden);
  EXPECT_EQ(classify(library.table(), &params, {1000, 1048}, {400, 490}), abi::kMixed);
  EXPECT_EQ(classify(library.table(), &params, {1000, 1048}, {536, 1001}), abi::kVisible);
  EXPECT_EQ(classify(library.table(), &params, {2000, 2048}, {1900, 2000}), abi::kHidden);
  EXPECT_EQ(classify(library.table(), &params, {2000, 2048}, {1900, 2001}), abi::kMixed);

  // A skipped value is never read, so its NaN cannot spread.
  AttentionArgs args = make_args(memory, {.q = 48, .kv = 4096, .dim = 4});
  ATTNC_SET_PARAMS(&args, &params);
  fill(slice(args.v, 2, 0, 3500), kNaN);
  options.library = &library.table();
  EXPECT_TRUE(matches_reference(args, library.spec()));
  args.params = nullptr;
  EXPECT_THAT(error_of(attnc_attention(&args, &options)),
              testing::HasSubstr("the array param 'doc'"));
}

TEST_P(Expressions, TilesThatADenseMaskHidesAreSkipped) {
  AttentionArgs args = make_args(memory, {.q = 100, .kv = 600});
  args.mask = memory.poisoned(ATTNC_BOOL, {1, 1, 100, 600});
  fill(args.mask, [](int64_t, int64_t, int64_t i, int64_t j) { return j >= 400 + i; });
  fill(slice(args.v, 2, 0, 400), kNaN);
  EXPECT_TRUE(matches_reference(args));
}

TEST_P(Expressions, FunctionsAreAccurateAndKeepTheirSpecialValues) {
  const auto library = compile(
      "score = 'f == 0 ? exp(s) : f == 1 ? exp2(s) : f == 2 ? log(s) : f == 3 ? tanh(s) : "
      "f == 4 ? sqrt(s) : f == 5 ? floor(s) : f == 6 ? min(s, 1) : max(1, s) / (f - 7)'\n"
      "[params]\nf = 0",
      GetParam());
  std::vector<float> inputs = {0,      1,   NAN, INFINITY, 88.7f, 89,
                               127.9f, 128, -80, -200,     3e38f, -3e38f};
  while (inputs.size() < 4096)
    inputs.push_back(std::ldexp(static_cast<float>(memory.pick(-9999, 9999)) / 1e4f,
                                runtime::i32(memory.pick(-20, 6))));
  for (int32_t f = 0; f < 8; ++f) {
    std::vector<float> scores = inputs;
    const int32_t zero = 0;
    runtime::call(library.table().targets->adjust,
                  {.scores = scores.data(),
                   .positions = &zero,
                   .heads = &zero,
                   .params = &f,
                   .steps = abi::kScore,
                   .rows = 1,
                   .vectors = 4096 / library.table().targets->lanes});
    for (size_t i = 0; i < inputs.size(); ++i) {
      const double exact =
          reference::evaluate(library.spec().score, library.spec(), &f, {.score = inputs[i]});
      const double tolerance =
          std::isfinite(exact)
              ? (4e-7 + (f == 0 ? 1e-7 * std::min(std::abs(inputs[i]), 100.0f) : 0)) *
                    std::abs(exact)
              : 0;
      ASSERT_THAT(scores[i], testing::NanSensitiveFloatNear(
                                 static_cast<float>(exact == -kInfinity ? -FLT_MAX : exact),
                                 static_cast<float>(tolerance)))
          << "function " << f << " of " << inputs[i];
    }
  }
}

TEST_P(Expressions, AScoreComesAfterSoftcapAndBeforeAlibiAndTheMask) {
  const auto library = compile(
      "score = 'abs(s) * (1 + h) - (q - k) % 3'\nmask = 's < 50 && (k + b) % 5 != 0'", GetParam());
  AttentionArgs args =
      make_args(memory, {.batch = 2, .heads = 2, .kv_heads = 1, .q = 70, .dim = 8});
  args.softcap = 1.5;
  args.alibi_slopes = memory.copy<float>({0.5, 0.25});
  args.mask = memory.normal(ATTNC_F32, {1, 2, 70, 70});
  options.library = &library.table();
  EXPECT_TRUE(matches_reference(args, library.spec()));
}

}  // namespace
}  // namespace attnc::test
