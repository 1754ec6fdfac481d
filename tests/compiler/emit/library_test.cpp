// Libraries for head dimensions outside the stock set.
#include "tests/support/tester.h"
#include "tools/measure/loaded_library.h"

namespace attnc::test {
namespace {

using testing::HasSubstr;

ATTNC_ON(Library, ATTNC_CPUS);

TEST_P(Library, DimensionsThatAreNotWholeVectors) {
  const tools::LoadedLibrary library(
      dsl::parse_spec(
          {"test",
           "name = 'odd'\nhead_dim = [3, 72]\nvalue_dim = [21, 72]\ncache_dtype = ['bf16', 'i8']"}),
      {.targets = compiler::parse_targets({GetParam()})});
  options.library = &library.table();
  for (const attnc_dtype cache : {ATTNC_F32, ATTNC_BF16, ATTNC_I8}) {
    for (const int64_t rows : {1, 2, 7, 31}) {
      EXPECT_TRUE(
          matches_reference(make_args(memory, {.q = rows, .kv = 150, .dim = 72, .cache = cache})));
      EXPECT_TRUE(matches_reference(
          make_args(memory, {.q = rows, .kv = 150, .dim = 3, .value_dim = 21, .cache = cache})));
    }
  }

  const AttentionArgs forward = make_args(memory, {.dim = 72});
  const GradientArgs gradients = make_gradients(memory, forward);
  EXPECT_THAT(error_of(attnc_attention_backward(&forward, &gradients, &options), ATTNC_UNSUPPORTED),
              HasSubstr("add 'backward = true'"));

  const auto refusal = [&](const Sizes& sizes) {
    const AttentionArgs args = make_args(memory, sizes);
    return error_of(attnc_attention(&args, &options), ATTNC_UNSUPPORTED);
  };
  EXPECT_THAT(
      refusal({.dim = 64}),
      testing::AllOf(
          HasSubstr("no kernel for head dimension 64; it has 3 with value dimension 21, 72"),
          HasSubstr("Add 64 to the spec's head_dim"), testing::Not(HasSubstr("attnc generate"))));
  EXPECT_THAT(refusal({.dim = 72, .type = ATTNC_BF16}), HasSubstr("no bf16 kernels; it has f32"));
  EXPECT_THAT(refusal({.dim = 72, .cache = ATTNC_F16}), HasSubstr("no kernels for f16 keys"));
}

}  // namespace
}  // namespace attnc::test
