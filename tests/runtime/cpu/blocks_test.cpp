// Caches of integers: quantising, and both schedules on what it makes.
#include <cmath>
#include <cstring>

#include "runtime/base/tensor.h"
#include "tests/support/tester.h"
#include "tools/reference/attention.h"
#include "tools/reference/elements.h"

namespace attnc::test {
namespace {

using runtime::row_of;
using testing::EndsWith;
using testing::HasSubstr;

ATTNC_ON(Blocks, ATTNC_CPUS, ATTNC_SCHEDULES, ATTNC_NARROW);
ATTNC_ON(Quantize, ATTNC_CPUS);

constexpr std::array kIntegers = {ATTNC_I8, ATTNC_Q8_0, ATTNC_Q4_0};

/// Returns `x` as integers, and for i8 its scales.
QuantizeArgs quantised(Memory& memory, const attnc_tensor& x, attnc_dtype type,
                       const Options& options, Layout layout = Layout::bhsd) {
  QuantizeArgs args;
  args.x = x;
  args.out = memory.poisoned(type, runtime::shape_of(x), layout);
  if (type == ATTNC_I8) args.scales = memory.poisoned(ATTNC_F32, runtime::shape_like(x, 1), layout);
  quantize(args, options);
  return args;
}

AttentionArgs with_cache(Memory& memory, AttentionArgs args, attnc_dtype type,
                         const Options& options) {
  const QuantizeArgs k = quantised(memory, args.k, type, options);
  const QuantizeArgs v = quantised(memory, args.v, type, options);
  std::tie(args.k, args.k_scales, args.v, args.v_scales) =
      std::tie(k.out, k.scales, v.out, v.scales);
  return args;
}

/// One block, by the rules of ggml's reference quantisers.
std::vector<uint8_t> block_of(const std::vector<float>& x, attnc_dtype type) {
  float peak = 0;
  for (const float each : x) peak = std::abs(each) > std::abs(peak) ? each : peak;
  const float step = type == ATTNC_Q8_0 ? std::abs(peak) / 127 : peak / -8;
  const float inverse = step == 0 ? 0 : 1 / step;
  std::vector<uint8_t> bytes(2);
  reference::store(bytes.data(), ATTNC_F16, 0, step);
  const auto nibble = [&](float value) {
    const volatile float scaled = value * inverse;  // It must not fuse with the sum.
    return std::min(15, static_cast<int>(scaled + 8.5f));
  };
  for (size_t n = 0; n < (type == ATTNC_Q8_0 ? 32U : 16U); ++n) {
    bytes.push_back(type == ATTNC_Q8_0 ? std::lround(x[n] * inverse)
                                       : nibble(x[n]) | (nibble(x[n + 16]) << 4));
  }
  return bytes;
}

TEST_P(Quantize, BlocksHaveTheBytesOfGgml) {
  for (uint32_t seed = 0; seed < seeds(40); ++seed) {
    memory = Memory(seed);
    const attnc_dtype blocks = seed % 2 == 0 ? ATTNC_Q8_0 : ATTNC_Q4_0;
    const Layout layout =
        memory.pick({Layout::bhsd, Layout::bshd, Layout::padded, Layout::reversed});
    const attnc_tensor x = memory.normal(memory.pick({ATTNC_F32, ATTNC_F16, ATTNC_BF16}),
                                         {2, 2, memory.pick(3, 80), 32 * memory.pick(1, 4)}, layout,
                                         memory.pick({1e-4, 1.0, 900.0}));
    // A row of zeros, one of halves that rounding must break, and peaks of both signs.
    fill(slice(x, 2, 0, 1), 0);
    fill(slice(x, 2, 1, 1), [](auto, auto, auto, int64_t d) {
      return d % 32 == 5 ? 127 : 0.5 * static_cast<double>(d - 40);
    });
    fill(slice(x, 2, 2, 1), [](int64_t b, auto, auto, int64_t d) { return (d + b) % 3 - 1; });
    const attnc_tensor out = quantised(memory, x, blocks, options, layout).out;
    ASSERT_EQ(memory.stray_writes(out), 0);
    const Shape by_block = runtime::shape_like(x, x.shape[3] / 32);
    for_each_index(by_block.data(), [&](int64_t b, int64_t h, int64_t i, int64_t block) {
      const std::vector<double> wide =
          values_of(slice(slice(slice(slice(x, 0, b, 1), 1, h, 1), 2, i, 1), 3, 32 * block, 32));
      const std::vector<uint8_t> expected = block_of({wide.begin(), wide.end()}, blocks);
      const auto* const bytes =
          reinterpret_cast<const uint8_t*>(row_of(out, b, h, i)) + (block * expected.size());
      ASSERT_EQ(std::vector(bytes, bytes + expected.size()), expected)
          << "seed " << seed << ", row " << i;
    });
  }
}

TEST_P(Quantize, BadArgumentsAreRefused) {
  QuantizeArgs args;
  args.x = memory.normal(ATTNC_F32, {1, 1, 2, 48});
  args.out = memory.poisoned(ATTNC_I8, {1, 1, 2, 48});
  EXPECT_THAT(error_of(attnc_quantize(&args, &options)), HasSubstr("scales is absent"));
  args.out.dtype = ATTNC_Q4_0;
  EXPECT_THAT(error_of(attnc_quantize(&args, &options)), HasSubstr("a multiple of 32"));
  args.out.dtype = ATTNC_F16;
  EXPECT_THAT(error_of(attnc_quantize(&args, &options)), HasSubstr("must be q8_0, q4_0 or i8"));
  args.x.shape[3] = 32;
  args.out = memory.poisoned(ATTNC_Q8_0, {1, 1, 2, 32});
  args.out.strides[2] = 33;
  EXPECT_THAT(error_of(attnc_quantize(&args, &options)), HasSubstr("overlap"));
}

TEST_P(Blocks, EveryOptionMatchesTheReference) {
  for (uint32_t seed = 0; seed < seeds(60); ++seed) {
    memory = Memory(seed);
    AttentionArgs args = random_args(memory);
    const int64_t dim = memory.pick({32, 64, 96, 128, 160, 256});
    const AttentionArgs blocks = make_args(
        memory,
        {.batch = args.q.shape[0],
         .heads = args.q.shape[1],
         .kv_heads = args.k.shape[1],
         .q = args.q.shape[2],
         .kv = args.k.shape[2],
         .dim = dim,
         .value_dim = memory.pick({dim, dim, int64_t{64}}),
         .type = args.q.dtype,
         .cache = seed % 2 == 0 ? ATTNC_Q8_0 : ATTNC_Q4_0,
         .layout = memory.pick({Layout::bhsd, Layout::bshd, Layout::padded, Layout::reversed})});
    std::tie(args.q, args.k, args.v, args.out) = std::tie(blocks.q, blocks.k, blocks.v, blocks.out);
    args.k_scales = args.v_scales = {};
    args.scale /= 4;  // It was drawn for a dimension that may have been smaller.
    ASSERT_TRUE(matches_reference(args)) << "seed " << seed;
  }
}

TEST_P(Blocks, DecodeTakesEveryCountOfRowsAndKeys) {
  for (int64_t rows = 1; rows <= 16; ++rows) {
    for (const attnc_dtype cache : kIntegers) {
      const Sizes sizes = {.heads = rows,
                           .kv_heads = 1,
                           .kv = memory.pick({1, 15, 16, 17, 255, 256, 257, 700}),
                           .dim = memory.pick({32, 64, 128})};
      ASSERT_TRUE(matches_reference(with_cache(memory, make_args(memory, sizes), cache, options)));
    }
  }
}

TEST_P(Blocks, DecodeMultipliesTheStoredIntegersWhenThatIsPermitted) {
  const std::string expected =
      arithmetic == abi::Arithmetic::bf16 ? "i16" : std::string(name_of(arithmetic));
  for (const attnc_dtype cache : kIntegers) {
    const AttentionArgs args =
        make_args(memory, {.heads = 4, .kv_heads = 1, .kv = 500, .dim = 160, .cache = cache});
    ASSERT_TRUE(matches_reference(args));
    EXPECT_THAT(Plan(args, options).describe(), EndsWith("arithmetic=" + expected));
    // A kernel that quietly ran in f32 would be more exact than this.
    EXPECT_GT(reference::compare(args).output.relative(), is_narrow() ? 1e-5 : 0);
  }
  const AttentionArgs ragged = make_args(memory, {.kv = 50, .dim = 80, .cache = ATTNC_I8});
  EXPECT_THAT(Plan(ragged, options).describe(), EndsWith("arithmetic=f32"));
}

TEST_P(Blocks, TheLargestSumsFit) {
  for (const attnc_dtype cache : {ATTNC_Q8_0, ATTNC_Q4_0}) {
    const AttentionArgs args =
        make_args(memory, {.heads = 2, .kv_heads = 1, .kv = 1024, .cache = cache});
    fill(args.q, 1);
    const size_t size = cache == ATTNC_Q8_0 ? 34 : 18;
    for (int64_t block = 0; block < 2 * args.k.shape[2]; ++block) {
      for (const attnc_tensor& t : {args.k, args.v}) {
        std::byte* const bytes = row_of(t, 0, 0, 0) + (block * size);
        const int code = t.data == args.k.data ? 0x7F : 0x80;
        std::memset(bytes, cache == ATTNC_Q8_0 ? code : 0xFF, size);
        std::memcpy(bytes, "\x00\x20", 2);  // 2^-7
      }
    }
    EXPECT_TRUE(matches_reference(args));
  }
}

// Each of the other keys has a weight of 1e-5 of the sink's, and they share an offset.
TEST_P(Blocks, WeightsBesideASinkAreNotLost) {
  const AttentionArgs floats = make_args(memory, {.kv = 256});
  fill(floats.q, [](auto, auto, auto, int64_t d) { return d == 0 ? 8 : 0; });
  fill(floats.k, [](auto, auto, int64_t j, int64_t d) { return j == 0 && d == 0 ? 11.5 : 0; });
  fill(floats.v, 1);
  for (const attnc_dtype cache : kIntegers)
    EXPECT_TRUE(matches_reference(with_cache(memory, floats, cache, options)));
}

TEST_P(Blocks, NaNReachesOnlyTheRowsThatSeeIt) {
  for (const int64_t rows : {4, 40}) {
    for (const attnc_dtype cache : kIntegers) {
      AttentionArgs floats = make_args(memory, {.heads = 2, .q = rows, .kv = 70});
      floats.causal = 1;
      fill(slice(slice(slice(floats.k, 1, 0, 1), 2, 69, 1), 3, 40, 1), kNaN);
      fill(slice(slice(floats.v, 1, 1, 1), 2, 0, 1), kNaN);
      const AttentionArgs args = with_cache(memory, floats, cache, options);
      EXPECT_TRUE(matches_reference(args));
      EXPECT_FALSE(std::isnan(reference::at(args.out, 0, 0, rows - 2, 0)));
      EXPECT_TRUE(std::isnan(reference::at(args.out, 0, 0, rows - 1, 0)));
      EXPECT_TRUE(std::isnan(reference::at(args.out, 0, 1, 0, 0)));
    }
  }
}

TEST_P(Blocks, AHugeHiddenRowCostsNoAccuracy) {
  for (const attnc_dtype cache : kIntegers) {
    AttentionArgs floats = make_args(memory, {.heads = 4, .kv_heads = 1, .kv = 100});
    floats.mask = memory.poisoned(ATTNC_BOOL, {1, 1, 1, 100});
    fill(floats.mask, [](auto, auto, auto, int64_t j) { return j != 50; });
    for (const attnc_tensor& t : {floats.k, floats.v}) fill(slice(t, 2, 50, 1), 4e5);
    EXPECT_TRUE(matches_reference(with_cache(memory, floats, cache, options)));
  }
}

TEST_P(Blocks, WhatTheyCannotBeIsRefused) {
  AttentionArgs args = make_args(memory, {.kv = 3, .cache = ATTNC_Q4_0});
  const GradientArgs gradients;
  EXPECT_THAT(error_of(attnc_attention_backward(&args, &gradients, &options), ATTNC_UNSUPPORTED),
              HasSubstr("quantised cache has no gradient"));
  args.v.shape[3] = args.out.shape[3] = 48;
  EXPECT_THAT(error_of(attnc_attention(&args, &options)),
              HasSubstr("v is q4_0 with a dimension of 48"));
  args = make_args(memory, {.kv = 32});
  args.mask = memory.poisoned(ATTNC_Q8_0, {1, 1, 1, 32});
  EXPECT_THAT(error_of(attnc_attention(&args, &options)), HasSubstr("mask is q8_0"));
}

}  // namespace
}  // namespace attnc::test
