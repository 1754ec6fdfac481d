// Generated score and mask code, and block skipping, on random expressions.
#include <cfloat>
#include <cmath>
#include <cstring>

#include "runtime/cpu/dispatch.h"
#include "tests/support/random_masks.h"
#include "tests/support/tester.h"
#include "tools/measure/loaded_library.h"
#include "tools/reference/attention.h"
#include "tools/reference/evaluate.h"

namespace attnc::test {
namespace {

ATTNC_ON(Expressions, ATTNC_CPUS);
ATTNC_ON(WholeSpecs, ATTNC_CPUS, ATTNC_NARROW);

tools::LoadedLibrary compile(const std::string& text, const compiler::GenerateOptions& options) {
  return tools::LoadedLibrary(dsl::parse_spec({"test", "name = 'test'\nhead_dim = 'any'\n" + text}),
                              options);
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
  runtime::call(
      library.targets->classify,
      {params, &visibility, {}, 0, 0, i32(q.begin), i32(q.last()), i32(k.begin), i32(k.last())});
  return static_cast<abi::Visibility>(visibility);
}

TEST_P(Expressions, SkippingNeverChangesAResult) {
  int decided = 0;
  for (uint32_t seed = 0; seed < 4; ++seed) {
    memory = Memory(seed + (std::strlen(GetParam()) * 100) + GetParam()[0]);
    const bool inexact = seed == 0;
    const auto [masks, spec] = RandomMasks(memory, inexact);
    const auto library = compile(spec, generating());
    const WithoutSkipping plain(library.table());

    runtime::ParamBlock params = RandomMasks::params_for(library.table(), memory);
    AttentionArgs args = make_args(
        memory,
        {.batch = 2, .heads = 2, .kv_heads = 1, .q = 170, .kv = RandomMasks::kLength, .dim = 2});
    args.q_offsets = memory.copy<int32_t>({-30, 140});
    params.attach(args);
    for (int32_t which = 0; which < RandomMasks::kCount; ++which) {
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
  EXPECT_GT(decided, 2 * RandomMasks::kCount)
      << "the analysis decides too little for this test to mean much";
}

TEST_P(Expressions, WindowsAndDocumentsAreSkipped) {
  const auto library = compile(
      "mask = 'k <= q && q - k < 512 && doc[q] == doc[k]'\n[params]\ndoc = 'i32[]'", generating());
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

TEST_P(Expressions, ChosenKeysKeepTheirPositions) {
  const auto library =
      compile("mask = 'k % 3 != 1 && k < 150'\nscore = 's + (q - k) / 50.0'", generating());
  options.library = &library.table();
  for (const int64_t heads : {2, 20}) {
    AttentionArgs args =
        make_args(memory, {.heads = heads, .kv_heads = 1, .q = 3, .kv = 400, .dim = 4});
    choose_keys(memory, args, 300);
    EXPECT_TRUE(matches_reference(args, library.spec()));
  }
}

TEST_P(Expressions, EachKeyHeadOfAStripeSkipsItsOwnBlocks) {
  const tools::LoadedLibrary library(
      dsl::parse_spec({"test", "name = 'test'\nhead_dim = 16\nmask = 'k / 300 == h / 2'"}),
      generating());
  options.library = &library.table();
  const AttentionArgs args =
      make_args(memory, {.heads = 6, .kv_heads = 3, .kv = 900, .dim = 16, .layout = Layout::bshd});
  EXPECT_TRUE(matches_reference(args, library.spec()));
}

TEST_P(Expressions, TilesThatADenseMaskHidesAreSkipped) {
  AttentionArgs args = make_args(memory, {.q = 100, .kv = 600});
  args.mask = memory.poisoned(ATTNC_BOOL, {1, 1, 100, 600});
  fill(args.mask, [](int64_t, int64_t, int64_t i, int64_t j) { return j >= 400 + i; });
  fill(slice(args.v, 2, 0, 400), kNaN);
  EXPECT_TRUE(matches_reference(args));
}

/// One hidden pair and one biased pair lie in tiles that are otherwise plain.
double band_with_flaws(attnc_dtype type, int64_t b, int64_t i, int64_t j) {
  const bool visible = j >= 260 * b && j <= 500 + i && (i != 77 || j != 300);
  if (type == ATTNC_BOOL) return visible ? 1 : 0;
  if (!visible) return -kInfinity;
  return i == 9 && j == 319 ? 2 : 0;
}

TEST_P(Expressions, AMaskThatHeadsShareGivesTheBitsOfOneForEach) {
  for (const attnc_dtype type : {ATTNC_BOOL, ATTNC_F32, ATTNC_F16, ATTNC_BF16}) {
    AttentionArgs args =
        make_args(memory, {.batch = 2, .heads = 4, .kv_heads = 2, .q = 131, .kv = 700, .dim = 8});
    std::vector<std::vector<double>> results;
    for (const int64_t heads : {1, 4}) {
      args.mask = memory.poisoned(type, {2, heads, 131, 700});
      fill(args.mask, [&](int64_t b, int64_t, int64_t i, int64_t j) {
        return band_with_flaws(type, b, i, j);
      });
      EXPECT_TRUE(matches_reference(args));
      results.push_back(values_of(args.out));
    }
    EXPECT_EQ(results[0], results[1]);
  }
}

TEST_P(Expressions, EachHeadMayHaveItsOwnSlopeForTheMask) {
  for (const int64_t rows : {1, 40}) {
    AttentionArgs args =
        make_args(memory, {.heads = 4, .kv_heads = 2, .q = 40, .kv = 90, .dim = 8});
    args.mask_slopes = memory.copy<float>({1, 0.5, 0.3, 0.01});
    EXPECT_THAT(error_of(attnc_attention(&args, &options)), testing::HasSubstr("an additive mask"));
    args.mask = memory.normal(ATTNC_F16, {1, 1, rows, 90});
    fill(slice(args.mask, 3, 0, 20), -kInfinity);
    GradientArgs gradients = make_gradients(memory, args);
    EXPECT_THAT(error_of(attnc_attention_backward(&args, &gradients, &options), ATTNC_UNSUPPORTED),
                testing::HasSubstr("mask_slopes"));
    gradients.d_mask = {};
    EXPECT_TRUE(matches_reference(args, gradients));
    args.mask_slopes = memory.copy<float>({1, 0, 1, 1});
    EXPECT_THAT(error_of(attnc_attention(&args, &options)),
                testing::HasSubstr("mask_slopes[1] is 0"));
  }
}

/// Applies the library's score to one row of 4,096.
std::vector<float> adjusted(const tools::LoadedLibrary& library, std::vector<float> scores,
                            const void* params) {
  const int32_t zero = 0;
  runtime::call(library.table().targets->steps.adjust,
                {.scores = scores.data(),
                 .positions = &zero,
                 .heads = &zero,
                 .params = params,
                 .steps = {abi::kScore},
                 .rows = 1,
                 .vectors = 4096 / library.table().targets->lanes});
  return scores;
}

TEST_P(Expressions, FunctionsAreAccurateAndKeepTheirSpecialValues) {
  const auto library = compile(
      "score = 'f == 0 ? exp(s) : f == 1 ? exp2(s) : f == 2 ? log(s) : f == 3 ? tanh(s) : "
      "f == 4 ? sqrt(s) : f == 5 ? floor(s) : f == 6 ? min(s, 1) : max(1, s) / (f - 7)'\n"
      "[params]\nf = 0",
      generating());
  std::vector<float> inputs = {0,      1,   NAN, INFINITY, 88.7f, 89,
                               127.9f, 128, -80, -200,     3e38f, -3e38f};
  while (inputs.size() < 4096)
    inputs.push_back(std::ldexp(static_cast<float>(memory.pick(-9999, 9999)) / 1e4f,
                                runtime::i32(memory.pick(-20, 6))));
  for (int32_t f = 0; f < 8; ++f) {
    const std::vector<float> scores = adjusted(library, inputs, &f);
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

TEST_P(Expressions, WavesAndPowersAreAccurateEverywhere) {
  const auto library = compile(
      "score = 'f == 0 ? sin(s) : f == 1 ? cos(s) : f == 2 ? sigmoid(s) : f == 3 ? log2(s) : "
      "pow(s, y)'\n"
      "minus_inf_hides = true\n[params]\nf = 0\ny = 0.0",
      generating());
  std::vector<float> inputs = {0, -0.0f, 1, -1, 8192, NAN, INFINITY, FLT_MAX, -FLT_MAX};
  while (inputs.size() < 4096) {
    inputs.push_back(std::ldexp(static_cast<float>(memory.pick(-9999999, 9999999)) / 1e7f,
                                runtime::i32(memory.pick(-12, inputs.size() % 2 == 0 ? 6 : 127))));
  }
  struct Params {
    int32_t f;
    float y;
  };
  for (const Params params :
       {Params{0}, {1}, {2}, {3}, {4, 0}, {4, 0.3f}, {4, -1}, {4, 6}, {4, INFINITY}}) {
    const std::vector<float> scores = adjusted(library, inputs, &params);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const auto exact = static_cast<float>(
          reference::evaluate(library.spec().score, library.spec(), &params, {.score = inputs[i]}));
      // A power's relative error grows with its logarithm.
      const float size = std::isnormal(exact) ? std::abs(exact) : 0;
      const float tolerance =
          params.f < 4 ? 3e-7f * std::max(size, 1.0f)
                       : (2e-7f * size * (2 + std::abs(std::log(size + FLT_MIN)))) + FLT_MIN;
      ASSERT_THAT(scores[i], testing::NanSensitiveFloatNear(exact, tolerance))
          << "function " << params.f << " of " << inputs[i] << " and " << params.y;
    }
  }
}

TEST_P(Expressions, ParamsHaveGradients) {
  const auto library = compile(
      "score = 'pow(1 + sigmoid(gain * s), cube[b][h][d]) * cos(gain) + log2(2 + sin(s * "
      "slope[h])) + "
      "(row + 9 < q_length || k != kv_length - 3 ? block[b][h][row][k % size(block, 3)] : -inf) + "
      "slope[0]'\n"
      "mask = '(row ^ k) % 5 != 0'\nminus_inf_hides = true\nbackward = true\n[let]\nd = 'clamp(q - "
      "k, 0, 2)'\n"
      "[params]\ngain = 0.7\nslope = 'f32[]'\ncube = 'f32[][][]'\nblock = 'f32[][][][]'\nunused = "
      "1.0",
      generating());
  options.library = &library.table();
  const auto normal = [&](int64_t count) {
    return static_cast<float*>(memory.normal(ATTNC_F32, {1, 1, 1, count}).data);
  };
  runtime::ParamBlock params(library.table());
  params.set(*params.find("slope"), attnc_f32_array{normal(2), {2}});
  params.set(*params.find("cube"), attnc_f32_array4{normal(12), {2, 2, 3}});
  params.set(*params.find("block"), attnc_f32_array4{normal(24), {2, 1, 3, 4}});
  AttentionArgs args =
      make_args(memory, {.batch = 2, .heads = 2, .kv_heads = 1, .q = 20, .kv = 37, .dim = 8});
  args.softcap = 3;
  params.attach(args);
  GradientArgs gradients = make_gradients(memory, args);
  std::vector<attnc_param_gradient> wanted = {{"block", normal(24)},
                                              {"gain", normal(1)},
                                              {"unused", normal(1)},
                                              {"cube", normal(12)},
                                              {"slope", normal(2)}};
  gradients.d_params = wanted.data();
  gradients.d_param_count = std::ssize(wanted);
  EXPECT_TRUE(matches_reference(args, gradients, library.spec()));

  for (const auto& [name, message] : {std::pair{"gain", "twice"}, {"spam", "lacks"}}) {
    wanted.back().name = name;
    EXPECT_THAT(error_of(attnc_attention_backward(&args, &gradients, &options)),
                testing::HasSubstr(message));
  }
}

TEST_P(Expressions, EveryOperationIsDifferentiated) {
  const auto library = compile(
      "score = '''f == 0 ? exp(s / 2) - exp2(-s) / (2 + s * s) : "
      "f == 1 ? log(s) * tanh(s) + sqrt(s * (h + 1)) : "
      "f == 2 ? min(s, 1) + max(-1, 2 * s) - abs(s) * floor(s) : s * table[floor(s) + 2]'''\n"
      "mask = 'f != 1 || s > 0.1'\nbackward = true\n[params]\nf = 0\ntable = 'f32[]'",
      generating());
  options.library = &library.table();
  runtime::ParamBlock params(library.table());
  params.set(*params.find("table"), attnc_f32_array{memory.copy<float>({1, -1, 2, 0.5}), {4}});
  for (int32_t f = 0; f < 4; ++f) {
    AttentionArgs args = make_args(memory, {.heads = 2, .q = 30, .dim = 8});
    args.softcap = 3;
    params.set(*params.find("f"), f);
    params.attach(args);
    EXPECT_TRUE(matches_reference(args, make_gradients(memory, args), library.spec())) << f;
  }
}

TEST_P(Expressions, AFlatBranchHasADerivativeOfZero) {
  // At this score, each has a factor of 0 and an infinite one in its chain rule.
  constexpr float kScore = -100;
  const std::vector<std::string> flat = {
      "sqrt(max(s, 0.0))",      "sqrt(-min(-s, 0.0))",
      "sqrt(s > 0 ? s : 0.0)",  "sqrt((s > 0) * s)",
      "sqrt(abs(s) + s)",       "exp(log(max(s, 0.0)))",
      "tanh(1 / max(s, 0.0))",  "tanh(max(s, 1.0) / (k - k))",
      "tanh(exp(-s))",          "tanh(exp2(max(s, 200.0)))",
      "1 / (1 + exp(-s))",      "tanh(max(s, 1.0) * exp(100.0 + k))",
      "(s > 0) * sqrt(s + 100)"};
  std::string score = "s";
  for (size_t f = 0; f < flat.size(); ++f)
    score.insert(0, "f == " + std::to_string(f) + " ? " + flat[f] + " : ");
  const auto library =
      compile("score = '3 * s + (" + score + ")'\nbackward = true\n[params]\nf = 0", generating());
  const abi::TargetKernels& kernels = *library.table().targets;
  for (int32_t f = 0; f < std::ssize(flat); ++f) {
    std::vector<float> scores(kernels.lanes, kScore);
    std::vector<float> derivatives(kernels.lanes);
    const int32_t zero = 0;
    runtime::call(kernels.backward.adjust, {.scores = scores.data(),
                                            .derivatives = derivatives.data(),
                                            .positions = &zero,
                                            .heads = &zero,
                                            .params = &f,
                                            .steps = {abi::kScore},
                                            .rows = 1,
                                            .vectors = 1});
    EXPECT_THAT(derivatives, testing::Each(3)) << flat[f];
    EXPECT_EQ(
        reference::evaluate_dual(library.spec().score, library.spec(), &f, {.score = kScore}).slope,
        3)
        << flat[f];
  }
}

TEST_P(Expressions, ADivisorThatIsAlwaysZeroGivesInfinities) {
  const auto library = compile("score = 'tanh(s / (k - k))'", generating());
  options.library = &library.table();
  EXPECT_TRUE(matches_reference(make_args(memory, {.q = 20, .dim = 8}), library.spec()));
}

TEST_P(WholeSpecs, AScoreComesAfterSoftcapAndBeforeAlibiAndTheMask) {
  const auto library = compile(
      "score = 'abs(s) * (1 + h) - (q - k) % 3'\nmask = 's < 50 && (k + b) % 5 != 0'\n"
      "arithmetic = '" +
          std::string(name_of(arithmetic)) + "'",
      generating());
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
