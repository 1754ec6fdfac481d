// The back end, loaded as llama.cpp loads it, against ggml's own CPU back end.
#include <dlfcn.h>
#include <ggml-cpp.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <random>
#include <span>
#include <utility>
#include <vector>

namespace {

using testing::HasSubstr;

size_t extra_overhead = 0;

struct Case {
  ggml_type type = GGML_TYPE_F16, value_type = type;
  int64_t dim = 64, value_dim = dim;
  int64_t sequences = 1, heads = 6, kv_heads = 2, queries = 1, keys = 256;
  int64_t mask_heads = 1;  ///< 0 means no mask.
  float max_bias = 0, softcap = 0;
  bool sinks = false, latent = false, rows = false;
  const char* cache_name = "k";
};

class Ggml : public testing::Test {
 protected:
  void load() {
    ASSERT_NE(ggml_backend_load(ATTNC_BACK_END), nullptr);
    start_context();
    cpu.reset(ggml_backend_init_by_name("CPU", nullptr));
    set_threads(1);
  }

  void start_context() { attnc.reset(ggml_backend_init_by_name("attnc", nullptr)); }

  void set_threads(int count) const {
    ggml_backend_reg* const registry =
        ggml_backend_dev_backend_reg(ggml_backend_get_device(attnc.get()));
    reinterpret_cast<ggml_backend_set_n_threads_t>(ggml_backend_reg_get_proc_address(
        registry, "ggml_backend_set_n_threads"))(attnc.get(), count);
  }

  ggml_tensor* normal(ggml_type type, std::array<int64_t, 4> ne) {
    ggml_tensor* const t = ggml_new_tensor(context.get(), type, 4, ne.data());
    std::vector<float> values(ggml_nelements(t));
    for (float& x : values) x = std::normal_distribution<float>()(random);
    ggml_quantize_chunk(type, values.data(), t->data, 0, ggml_nrows(t), ne[0], nullptr);
    return t;
  }

  /// Each sequence is causal, ends short of the padded cache, and has a hole as a shared cache
  /// does.
  ggml_tensor* mask_of(const Case& c) {
    const int64_t rows = c.queries + 3;
    ggml_tensor* const mask =
        ggml_new_tensor_4d(context.get(), GGML_TYPE_F16, c.keys, rows, c.mask_heads, c.sequences);
    for (int64_t n = 0; n < ggml_nelements(mask); ++n) {
      const int64_t key = n % c.keys;
      const int64_t position = c.keys - rows - (7 * (n / c.keys / rows)) + (n / c.keys % rows);
      const float distance = c.max_bias > 0 ? static_cast<float>(key - position) : 0;
      static_cast<ggml_fp16_t*>(mask->data)[n] =
          ggml_fp32_to_fp16(key > position || (key >= 20 && key < 150) ? -INFINITY : distance);
    }
    return mask;
  }

  /// The tensors are laid out as llama.cpp's are, with the heads of a token together.
  ggml_tensor* node_of(const Case& c) {
    context.reset(ggml_init({.mem_size = size_t{64} << 20}));
    ggml_context* const ctx = context.get();
    const auto by_head = [&](ggml_tensor* t) { return ggml_permute(ctx, t, 0, 2, 1, 3); };
    const int64_t stored = c.rows ? 3 * c.keys : c.keys;
    const int64_t caches = c.rows ? 1 : c.sequences;
    ggml_tensor* const q = by_head(normal(GGML_TYPE_F32, {c.dim, c.heads, c.queries, c.sequences}));
    ggml_tensor* const k =
        ggml_set_name(by_head(normal(c.type, {c.dim, c.kv_heads, stored, caches})), c.cache_name);
    ggml_tensor* const v =
        c.latent ? ggml_view_4d(ctx, k, c.value_dim, stored, c.kv_heads, caches, k->nb[1], k->nb[2],
                                k->nb[3], 0)
                 : by_head(normal(c.value_type, {c.value_dim, c.kv_heads, stored, caches}));
    ggml_tensor* const mask = c.mask_heads > 0 ? mask_of(c) : nullptr;
    ggml_tensor* node = nullptr;
    if (c.rows) {
      ggml_tensor* const rows = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, c.keys, c.sequences);
      for (int n = 0;
           int32_t& row : std::span(static_cast<int32_t*>(rows->data), ggml_nelements(rows)))
        row = n++ % c.keys == 30 ? -1 : static_cast<int32_t>(random() % stored);
      node = ggml_flash_attn_ext_rows(ctx, q, k, v, mask, rows, 0.1f, c.max_bias, c.softcap);
    } else {
      node = ggml_flash_attn_ext(ctx, q, k, v, mask, 0.1f, c.max_bias, c.softcap);
    }
    if (c.sinks) ggml_flash_attn_ext_add_sinks(node, normal(GGML_TYPE_F32, {c.heads, 1, 1, 1}));
    return node;
  }

  bool takes(const Case& c) { return ggml_backend_supports_op(attnc.get(), node_of(c)); }

  std::vector<float> result_of(ggml_tensor* node, ggml_backend_t backend) const {
    const std::span values(static_cast<float*>(node->data), ggml_nelements(node));
    std::ranges::fill(values, NAN);
    ggml_cgraph* const graph = ggml_new_graph(context.get());
    ggml_build_forward_expand(graph, node);
    EXPECT_EQ(ggml_backend_graph_compute(backend, graph), GGML_STATUS_SUCCESS);
    return {values.begin(), values.end()};
  }

  /// ggml rounds the queries to the cache's type, so the bound depends on that.
  void expect_agreement(const Case& c) {
    ggml_tensor* const node = node_of(c);
    ASSERT_TRUE(ggml_backend_supports_op(attnc.get(), node));
    const std::vector<float> expected = result_of(node, cpu.get());
    set_threads(1);
    const std::vector<float> actual = result_of(node, attnc.get());
    const double error =
        std::transform_reduce(actual.begin(), actual.end(), expected.begin(), 0.0, std::plus(),
                              [](float a, float b) { return (a - b) * (a - b); });
    const double norm = std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0);
    EXPECT_LT(std::sqrt(error / norm),
              c.type == GGML_TYPE_F32 ? 1e-5 : (c.type == GGML_TYPE_F16 ? 1e-3 : 1e-2))
        << ggml_type_name(c.type) << " with " << c.queries << " queries";
    set_threads(3);
    EXPECT_EQ(result_of(node, attnc.get()), actual);
  }

  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed)
  ggml_context_ptr context;
  ggml_backend_ptr attnc, cpu;
};

TEST_F(Ggml, EveryTypeOfCacheAsTheContextGrows) {
  load();
  for (const ggml_type type :
       {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
    expect_agreement({.type = type, .queries = 40});
    expect_agreement({.type = type, .keys = 2304});
    expect_agreement({.type = type, .sequences = 3, .queries = 2});
  }
}

// One back end meets every pair, so a plan must not be kept for values of another type.
TEST_F(Ggml, KeysAndValuesOfDifferentTypes) {
  load();
  for (const ggml_type keys : {GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
    for (const ggml_type values : {GGML_TYPE_F32, GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}) {
      expect_agreement({.type = keys, .value_type = values, .queries = 21});
      expect_agreement({.type = keys, .value_type = values, .keys = 1280});
    }
  }
  expect_agreement({.type = GGML_TYPE_Q8_0, .value_type = GGML_TYPE_F16, .value_dim = 40});
  expect_agreement({.value_type = GGML_TYPE_Q8_0, .dim = 72, .value_dim = 64});
}

TEST_F(Ggml, EveryOption) {
  load();
  for (const int64_t queries : {1, 21}) {
    const auto check = [&](Case c) {
      c.queries = queries;
      expect_agreement(c);
    };
    check({.type = GGML_TYPE_F32, .max_bias = 8});
    check({.type = GGML_TYPE_F32, .mask_heads = 0, .softcap = 1.5});
    check({.type = GGML_TYPE_F32, .sequences = 2, .mask_heads = 6, .sinks = true});
    check({.dim = 72, .value_dim = 40});
    check({.dim = 576, .value_dim = 512, .kv_heads = 1, .latent = true});
    check({.type = GGML_TYPE_F32, .sequences = 3, .rows = true});
    check({.type = GGML_TYPE_Q8_0, .sequences = 2, .max_bias = 8, .rows = true});
  }
}

TEST_F(Ggml, WhatItCannotDoIsDeclined) {
  load();
  EXPECT_TRUE(takes({}));
  EXPECT_FALSE(takes({.type = GGML_TYPE_Q5_1}));
  EXPECT_FALSE(takes({.type = GGML_TYPE_Q8_0, .value_type = GGML_TYPE_Q5_1}));
  EXPECT_FALSE(takes({.dim = 640}));
  EXPECT_FALSE(takes({.mask_heads = 2}));
  ggml_tensor* const node = node_of({});
  EXPECT_FALSE(ggml_backend_supports_op(attnc.get(), ggml_relu(context.get(), node)));
  node->op_params[5] = 1;
  EXPECT_FALSE(ggml_backend_supports_op(attnc.get(), node));
}

TEST_F(Ggml, ItStaysOutOfTheProbeOfAutomaticFusion) {
  load();
  // The second is the name of a model without a cache, such as BERT.
  for (const char* name : {"cache_k_l0 (view) (permuted)", "Kcur-0 (permuted) (copy)"}) {
    const Case token = {.keys = 1024, .cache_name = name};
    start_context();
    EXPECT_FALSE(takes(token));
    EXPECT_FALSE(takes({.queries = 256, .keys = 256, .cache_name = name}));
    EXPECT_TRUE(takes({.queries = 512, .keys = 1024, .cache_name = name}));
    EXPECT_TRUE(takes(token));
    start_context();
    EXPECT_FALSE(takes(token));
    set_threads(2);
    EXPECT_TRUE(takes(token));
  }
  EXPECT_FALSE(takes({.keys = 256, .cache_name = "cache_k_l0 (view) (permuted)"}));
}

// An encoder turns fused attention off for good if its device declines the first graph.
TEST_F(Ggml, ItTakesASmallImageFromTheStart) {
  load();
  start_context();
  EXPECT_TRUE(takes({.kv_heads = 6, .queries = 196, .keys = 196, .mask_heads = 0}));
}

/// Loads the back end in a process of its own, since it reads the environment and speaks only once.
class GgmlDeathTest : public Ggml {
 protected:
  GgmlDeathTest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  void try_loading(const char* value, const char* variable = "ATTNC_ARITHMETIC") {
    setenv(variable, value, 1);  // NOLINT(concurrency-mt-unsafe)
    if (!ggml_backend_load(ATTNC_BACK_END)) std::_Exit(3);
    load();
    attend_and_exit();
  }

  /// With values of 1, each result is the share of its row's weights that was read.
  void exit_with_whether_values_were_left_out(const char* tolerance) {
    setenv("ATTNC_TOLERANCE", tolerance, 1);  // NOLINT(concurrency-mt-unsafe)
    load();
    ggml_tensor* const node = node_of({.type = GGML_TYPE_F32, .keys = 4096});
    const auto floats = [&](int source) {
      return std::span(static_cast<float*>(node->src[source]->data),
                       ggml_nelements(node->src[source]));
    };
    for (float& x : floats(0)) x *= 4;
    std::ranges::fill(floats(2), 1.0f);
    const float least = std::ranges::min(result_of(node, attnc.get()));
    if (least < 0.99f - 1e-5f) std::_Exit(2);
    std::_Exit(least < 0.999f);
  }

  void run_an_encoder_beside_a_model_with(int threads) {
    load();
    set_threads(threads);
    const ggml_backend_ptr model = std::move(attnc);
    start_context();
    attend_and_exit();
  }

  void attend_and_exit() {
    result_of(node_of({.queries = 40}), attnc.get());
    std::_Exit(0);
  }
};

TEST_F(GgmlDeathTest, ItSaysWhatRunsOrWhyNothingDoes) {
  EXPECT_EXIT(try_loading(""), testing::ExitedWithCode(0),
              "is running attention on .*arithmetic=f32");
  EXPECT_EXIT(try_loading("i7"), testing::ExitedWithCode(3), HasSubstr("'i7'"));
  extra_overhead = 16;
  EXPECT_EXIT(try_loading(""), testing::ExitedWithCode(3), HasSubstr("another version of ggml"));
  extra_overhead = 0;
}

TEST_F(GgmlDeathTest, AToleranceLeavesOutAtMostItsShare) {
  EXPECT_EXIT(exit_with_whether_values_were_left_out(""), testing::ExitedWithCode(0),
              "arithmetic=f32, threads");
  EXPECT_EXIT(exit_with_whether_values_were_left_out("0.01"), testing::ExitedWithCode(1),
              HasSubstr("tolerance=0.01,"));
}

TEST_F(GgmlDeathTest, ABadToleranceIsRefused) {
  for (const char* text : {"1%", "0,01", "on", "1e99"})
    EXPECT_EXIT(try_loading(text, "ATTNC_TOLERANCE"), testing::ExitedWithCode(3), "be a number");
  for (const char* text : {"-0.1", "1.5", "nan"})
    EXPECT_EXIT(try_loading(text, "ATTNC_TOLERANCE"), testing::ExitedWithCode(3), "from 0 to 1");
}

TEST_F(GgmlDeathTest, AnEncoderTakesTheThreadsOfItsModel) {
  EXPECT_EXIT(run_an_encoder_beside_a_model_with(7), testing::ExitedWithCode(0),
              HasSubstr("threads=7\n"));
}

}  // namespace

// This takes the place of ggml's own, so that a test can pose as a version with larger tensors.
size_t ggml_tensor_overhead() {
  return reinterpret_cast<size_t (*)()>(dlsym(RTLD_NEXT, "ggml_tensor_overhead"))() +
         extra_overhead;
}
