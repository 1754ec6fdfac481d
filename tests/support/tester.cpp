#include "tests/support/tester.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/base/tensor.h"
#include "runtime/call/library.h"
#include "runtime/cpu/dispatch.h"
#include "tools/reference/attention.h"
#include "tools/reference/elements.h"
#include "tools/reference/gradient.h"

extern "C" const attnc_library attnc_split_library;

namespace attnc::test {
namespace {

#ifdef ATTNC_HAS_SPLIT_LIBRARY
constexpr const attnc_library* kSplitLibrary = &attnc_split_library;
#else
constexpr const attnc_library* kSplitLibrary = nullptr;
#endif

attnc_tensor random_mask(Memory& m, const Sizes& s) {
  Shape shape = {s.batch, s.heads, s.q, s.kv};
  for (int64_t& extent : shape) extent = m.chance(0.3) ? 1 : extent;
  const attnc_tensor mask =
      m.poisoned(m.pick({ATTNC_BOOL, ATTNC_BOOL, ATTNC_F32, ATTNC_F16, ATTNC_BF16}), shape,
                 m.pick({Layout::bhsd, Layout::padded}));
  // Runs of keys, so that whole tiles are hidden or plain as well as mixed.
  const int64_t run = m.pick({1, 7, 50, 200});
  const bool biased = m.chance(0.5);
  fill(mask, [&](int64_t b, int64_t h, int64_t i, int64_t j) -> double {
    const bool visible = ((j / run) + (i / (run + 20)) + b + h) % 3 != 1;
    if (mask.dtype == ATTNC_BOOL) return visible ? 1 : 0;
    if (!visible) return -kInfinity;
    return biased ? std::sin(i + (3 * j)) : 0;
  });
  return mask;
}

template <class T, class Draw>
T* random_list(Memory& m, int64_t count, Draw draw) {
  std::vector<T> values(count);
  for (T& value : values) value = static_cast<T>(draw());
  return m.copy(values);
}

Sizes random_sizes(Memory& m, attnc_dtype narrow) {
  Sizes s = {.batch = m.pick(1, 3), .kv_heads = m.pick(1, 2)};
  s.heads = s.kv_heads * m.pick({1, 1, 2, 3, 5});
  s.q = m.chance(0.5) ? m.pick(1, 5) : m.pick(1, 110);
  s.kv = s.q <= 5 && m.chance(0.3) ? m.pick(1000, 2600) : m.pick(1, 300);
  s.dim = m.chance(0.7) ? m.pick({32, 64, 80, 96, 128, 256}) : m.pick(1, 70);
  s.value_dim = m.chance(0.85) ? s.dim : m.pick(8, 100);
  s.type = m.pick({ATTNC_F32, ATTNC_F32, ATTNC_F16, ATTNC_BF16});
  s.cache = m.chance(0.6) ? s.type : m.pick({ATTNC_F32, ATTNC_F16, ATTNC_BF16, ATTNC_I8});
  s.layout = m.pick({Layout::bhsd, Layout::bshd, Layout::padded, Layout::reversed});
  if (narrow == ATTNC_F32) return s;
  s.type = s.cache = narrow;
  s.dim = s.value_dim = m.pick({32, 64, 80, 96, 128, 256});
  if (s.layout == Layout::padded) s.layout = Layout::bshd;
  return s;
}

}  // namespace

uint32_t seeds(uint32_t all) {
  const char* const percent = std::getenv("ATTNC_TEST_PERCENT");  // NOLINT(concurrency-mt-unsafe)
  return percent ? ((all * std::stoi(percent)) + 99) / 100 : all;
}

AttentionArgs make_args(Memory& m, const Sizes& s) {
  const bool quantised = s.cache == ATTNC_I8;
  AttentionArgs args;
  args.q = m.normal(s.type, {s.batch, s.heads, s.q, s.dim}, s.layout);
  args.k = m.normal(s.cache, {s.batch, s.kv_heads, s.kv, s.dim}, s.layout,
                    quantised ? 1 / kCacheQuantum : 1);
  args.v = m.normal(s.cache, {s.batch, s.kv_heads, s.kv, s.value_dim}, s.layout,
                    quantised ? 1 / kCacheQuantum : 1);
  args.out = m.poisoned(s.type, {s.batch, s.heads, s.q, s.value_dim}, s.layout);
  args.lse = m.poisoned(ATTNC_F32, {s.batch, s.heads, s.q, 1}, s.layout);
  if (quantised) {
    args.k_scales = m.normal(ATTNC_F32, {s.batch, s.kv_heads, s.kv, 1}, s.layout, kCacheQuantum);
    args.v_scales = m.normal(ATTNC_F32, {s.batch, s.kv_heads, s.kv, 1}, s.layout, kCacheQuantum);
  }
  return args;
}

AttentionArgs random_args(Memory& m, attnc_dtype narrow) {
  const Sizes s = random_sizes(m, narrow);
  AttentionArgs args = make_args(m, s);
  const auto sometimes = [&] { return m.chance(0.25); };
  const auto real = [&](double low, double high) {
    return static_cast<float>(std::uniform_real_distribution(low, high)(m.random()));
  };
  args.causal = m.chance(0.5) ? 1 : 0;
  if (sometimes()) {
    args.has_scale = 1;
    args.scale = real(-1.5, 1.5) / std::sqrt(static_cast<float>(s.dim));
  }
  if (sometimes()) args.softcap = real(0.5, 30);
  if (sometimes()) {
    args.has_window = 1;
    args.window_left = m.pick(-1, s.kv);
    args.window_right = m.pick(-1, 40);
  }
  if (sometimes()) {
    args.has_q_offset = 1;
    args.q_offset = m.pick(-s.q, s.kv + 5);
  } else if (sometimes()) {
    args.q_offsets = random_list<int32_t>(m, s.batch, [&] { return m.pick(-s.q, s.kv + 5); });
  }
  if (sometimes()) {
    args.kv_lengths = random_list<int32_t>(m, s.batch, [&] { return m.pick(0, s.kv); });
    for (int64_t b = 0; b < s.batch; ++b) {
      for (const attnc_tensor& t : {args.k, args.v, args.k_scales, args.v_scales}) {
        const int64_t used = args.kv_lengths[b];
        if (t.data && t.dtype != ATTNC_I8)
          fill(slice(slice(t, 0, b, 1), 2, used, s.kv - used), kNaN);
      }
    }
  }
  if (sometimes())
    args.alibi_slopes = random_list<float>(m, s.heads, [&] { return real(0, 0.02); });
  if (sometimes()) args.sinks = random_list<float>(m, s.heads, [&] { return real(-3, 3); });
  if (m.chance(0.4)) args.mask = random_mask(m, s);
  return args;
}

void choose_keys(Memory& m, AttentionArgs& args, int64_t count) {
  args.index_heads = m.pick({int64_t{1}, args.k.shape[1]});
  args.index_count = count;
  std::vector<int32_t> keys(std::max(count, args.k.shape[2] + m.pick({0, 30})), -1);
  std::iota(keys.begin(), keys.begin() + args.k.shape[2], 0);
  std::vector<int32_t> lists;
  for (int64_t n = args.q.shape[0] * args.index_heads * args.q.shape[2]; n > 0; --n) {
    std::ranges::shuffle(keys, m.random());
    lists.insert(lists.end(), keys.begin(), keys.begin() + count);
  }
  args.indices = m.copy(lists);
}

GradientArgs make_gradients(Memory& m, const AttentionArgs& args, Layout layout) {
  using runtime::shape_of;
  GradientArgs g;
  g.d_out = m.normal(args.out.dtype, shape_of(args.out), layout);
  g.d_q = m.poisoned(args.q.dtype, shape_of(args.q), layout);
  g.d_k = m.poisoned(args.k.dtype, shape_of(args.k), layout);
  g.d_v = m.poisoned(args.v.dtype, shape_of(args.v), layout);
  if (runtime::is_float(args.mask.dtype))
    g.d_mask = m.poisoned(ATTNC_F32, shape_of(args.mask), layout);
  if (args.sinks) g.d_sinks = static_cast<float*>(m.bytes(args.q.shape[1] * sizeof(float)));
  return g;
}

void run(const AttentionArgs& args, const GradientArgs& gradients, const Options& options) {
  const Plan plan(args, options);
  Memory memory;
  const size_t size = plan.backward_workspace_size(args, gradients);
  plan.run_backward(args, gradients, memory.bytes(size), size);
  wait_for_gpu();
}

void run(const AttentionArgs& args, const Options& options) {
  const Plan plan(args, options);
  Memory memory;
  plan.run(args, memory.bytes(plan.workspace_size()), plan.workspace_size());
  wait_for_gpu();
}

std::string error_of(attnc_status actual, attnc_status expected) {
  EXPECT_EQ(actual, expected) << attnc_last_error();
  return actual == ATTNC_OK ? "" : attnc_last_error();
}

std::string test_name_of(std::string parameter) {
  std::ranges::replace(parameter, '-', '_');
  return parameter;
}

double OnTarget::bound(attnc_dtype result) const {
  return reference::tolerance(result, name_of(arithmetic)) * (is_narrow() ? spread : 1);
}

void OnTarget::SetUp() {
  const std::string_view parameter = GetParam();
  parameter.starts_with("cuda") ? set_up_gpu(parameter) : set_up_cpu(parameter);
}

void OnTarget::set_up_gpu(std::string_view name) {
  if (runtime::stock_library().cuda_target_count == 0) GTEST_SKIP() << "built without CUDA";
  const bool on_groups = name.starts_with("cuda_90a");
  options.target = on_groups ? "sm_90a" : "cuda";
  if (name != "cuda") type = name.ends_with("_f16") ? ATTNC_F16 : ATTNC_BF16;
  smallest_dim_ = on_groups ? 64 : 32;
  const std::optional<int> ordinal = on_groups ? ordinal_of_capability(90) : 0;
  if (!ordinal) GTEST_SKIP() << "no GPU has capability 9.0";
  gpu.emplace(*ordinal);
}

void OnTarget::set_up_cpu(std::string_view parameter) {
  target = parameter.substr(0, parameter.find('_'));
  options.target = target.c_str();
  const bool is_short = parameter.ends_with("_short");
  if (parameter != target && !is_short && !parameter.ends_with("_staged")) {
    options.arithmetic = GetParam() + target.size() + 1;
    arithmetic = dsl::parse_arithmetic(options.arithmetic).value_or(arithmetic);
  }
  const bool is_forced = parameter != target;
  if (!abi::can_run(compiler::parse_targets({target}).front().id)) {
    const bool needs_avx512 =
        arithmetic == abi::Arithmetic::bf16 || arithmetic == abi::Arithmetic::i8;
    if (!needs_avx512 || !kSplitLibrary || !abi::can_run(abi::Target::avx2))
      GTEST_SKIP() << "this CPU cannot run " << GetParam();
    target = "avx512-bf16";
    options.target = "avx2";
    options.library = kSplitLibrary;
  }
  if (is_forced) end_short_schedule_at(is_short ? INT32_MAX : 0);
}

void OnTarget::end_short_schedule_at(int32_t size) {
  const runtime::Backend backend(&options);
  library_ = *backend.library;
  kernels_ = *backend.kernels;
  heads_.assign(kernels_.heads, kernels_.heads + library_.head_count);
  for (abi::HeadKernels& head : heads_) {
    for (const abi::Arithmetic each : abi::kArithmetics)
      head.prefill[each].blocking.short_keys = head.prefill[each].blocking.short_rows = size;
  }
  kernels_.heads = heads_.data();
  library_.targets = &kernels_;
  library_.target_count = 1;
  options.library = &library_;
}

compiler::GenerateOptions OnTarget::generating() const {
  compiler::GenerateOptions generate = {.targets = compiler::parse_targets({target})};
  if (target != options.target) generate.compile_as = abi::Target::avx2;
  return generate;
}

AttentionArgs OnTarget::make(Sizes s) {
  if (on_tensor_cores() && s.type == ATTNC_F32) s.type = s.cache = type;
  if (on_tensor_cores() && s.dim == s.value_dim && s.dim < smallest_dim_)
    s.dim = s.value_dim = smallest_dim_;
  return make_args(memory, s);
}

testing::AssertionResult OnTarget::matches_reference(const AttentionArgs& args,
                                                     const dsl::Spec& spec) {
  run(args, options);
  const auto [output, lse] = reference::compare(args, spec);
  const int64_t strays = memory.stray_writes(args.out) + memory.stray_writes(args.lse);
  if (output.relative() <= bound(args.q.dtype) && lse.relative() <= bound(ATTNC_F32) &&
      strays == 0) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "output error " << output.relative() << ", log-sum-exp error " << lse.relative() << ", "
         << strays << " stray bytes, for q " << testing::PrintToString(args.q.shape) << " and v "
         << testing::PrintToString(args.v.shape) << " with " << Plan(args, options).describe();
}

testing::AssertionResult OnTarget::matches_reference(const AttentionArgs& args,
                                                     const GradientArgs& gradients,
                                                     const dsl::Spec& spec) {
  if (testing::AssertionResult forward = matches_reference(args, spec); !forward) return forward;
  run(args, gradients, options);
  const double error = reference::compare_gradients(args, gradients, spec).relative();
  int64_t strays = 0;
  for (const attnc_tensor& t : {gradients.d_q, gradients.d_k, gradients.d_v, gradients.d_mask})
    strays += memory.stray_writes(t);
  if (error <= bound(std::max(args.q.dtype, args.k.dtype)) && strays == 0)
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "gradient error " << error << ", " << strays << " stray bytes, for q "
         << testing::PrintToString(args.q.shape) << " and v "
         << testing::PrintToString(args.v.shape);
}

}  // namespace attnc::test
