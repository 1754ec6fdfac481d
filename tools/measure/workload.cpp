#include "tools/measure/workload.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <deque>
#include <numeric>
#include <optional>
#include <random>
#include <stdexcept>

#include "runtime/arena.h"
#include "runtime/range.h"
#include "tools/measure/gpu.h"
#include "tools/reference/attention.h"
#include "tools/reference/elements.h"
#include "tools/reference/evaluate.h"
#include "tools/reference/gradient.h"
#include "tools/reference/layer.h"

namespace attnc::tools {
namespace {

constexpr int64_t kRowsChecked = 24;

attnc_dtype api_type(dsl::DType type) { return ATTNC_F32 + static_cast<int>(type); }

void require_close(const reference::Distance& distance, attnc_dtype type, const Shape& shape) {
  if (distance.relative() <= reference::tolerance(type)) return;
  throw std::runtime_error(
      fmt::format("on {} the result is off by {:.2g}, above the tolerance of {}", shape.text(),
                  distance.relative(), reference::tolerance(type)));
}

/// Owns tensors, aligned as a framework's would be.
class Tensors {
 public:
  attnc_tensor normal(attnc_dtype type, const std::vector<int64_t>& shape, double mean = 0,
                      double deviation = 1) {
    // Drawing hundreds of megabytes would take longer than timing them, so a long run is repeated.
    constexpr int64_t kPeriod = 1'000'003;
    const int64_t size = size_of(type);
    const int64_t bytes = byte_count(shape, size).value_or(INT64_MAX / 2);
    void* const data =
        runtime::Arena(buffers_.emplace_back(runtime::allocate(bytes + runtime::kCacheLine)).get())
            .take<char>(bytes);
    std::normal_distribution<double> draw(mean, deviation);
    for (int64_t i = 0; i < std::min(bytes / size, kPeriod); ++i)
      reference::store(data, type, i, draw(random_));
    for (int64_t at = kPeriod * size; at < bytes; at += kPeriod * size) {
      std::memcpy(static_cast<char*>(data) + at, data, std::min(kPeriod * size, bytes - at));
    }
    return attnc_bhsd(data, type, shape[0], shape[1], shape[2], shape[3]);
  }

  std::mt19937& random() { return random_; }

 private:
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): repeatable on purpose
  std::deque<runtime::Buffer> buffers_;
};

double visible_pairs(const Shape& s, const dsl::Spec& spec, const void* params) {
  // A mask is counted on a sample of rows, since interpreting it everywhere would take too long.
  const int64_t rows = s.batch * s.heads * s.q_length;
  const int64_t step = spec.mask.empty() ? 1 : (rows / 1000) | 1;
  double pairs = 0;
  for (int64_t row = step / 2; row < rows; row += step) {
    const int64_t p = s.kv_length - s.q_length + (row % s.q_length);
    const int64_t keys = s.causal ? std::max<int64_t>(p + 1, 0) : s.kv_length;
    if (spec.mask.empty()) pairs += static_cast<double>(keys);
    for (int64_t j = 0; !spec.mask.empty() && j < keys; ++j) {
      pairs +=
          reference::evaluate(spec.mask, spec, params,
                              {0, row / s.q_length / s.heads, row / s.q_length % s.heads, p, j});
    }
  }
  return pairs * static_cast<double>(step);
}

class AttentionWorkload : public Workload {
 public:
  AttentionWorkload(const Shape& s, const ParamValues& params) : shape_(s) {
    // A model's layers each have a cache, so by its next turn none of it is left in the CPU's.
    constexpr double kColdBytes = 400e6;
    const int64_t copies = s.q_length <= 16 && s.kv_length > s.q_length
                               ? static_cast<int64_t>(std::ceil(kColdBytes / cache_bytes()))
                               : 1;
    const int64_t pages = s.page_size == 0 ? 1 : runtime::ceil_div(s.kv_length, s.page_size);
    const auto cache = [&](attnc_dtype type, int64_t dim, double mean, double deviation) {
      attnc_tensor t = tensors_.normal(
          type,
          {copies * s.batch * pages, s.kv_heads, s.page_size == 0 ? s.kv_length : s.page_size, dim},
          mean, deviation);
      t.shape[0] /= copies;
      return t;
    };
    AttentionArgs args;
    const bool quantised = s.cache_dtype == dsl::DType::i8;
    args.q = tensors_.normal(api_type(s.dtype), {s.batch, s.heads, s.q_length, s.dim});
    args.out = tensors_.normal(api_type(s.dtype), {s.batch, s.heads, s.q_length, s.value_dim});
    args.k = cache(api_type(s.cache_dtype), s.dim, 0, quantised ? 25 : 1);
    args.v = cache(api_type(s.cache_dtype), s.value_dim, 0, quantised ? 25 : 1);
    if (quantised) {
      args.k_scales = cache(ATTNC_F32, 1, 0.04, 0.004);
      args.v_scales = cache(ATTNC_F32, 1, 0.04, 0.004);
    }
    args.causal = s.causal ? 1 : 0;
    params.block().attach(args);
    if (s.page_size != 0) scatter_pages(args, pages);
    first_ = args;
    copies_ = copies;
  }

  void check(const LoadedLibrary& library, int threads) override {
    const int64_t rows = shape_.batch * shape_.heads * shape_.q_length;
    std::memset(first_.out.data, 0xFF, rows * shape_.value_dim * size_of(first_.out.dtype));
    if (library.is_for_gpu()) {
      GpuProblem& gpu = gpu_.emplace(first_, library.table(), copies_);
      gpu.run(Plan(first_, library.options(threads)), gpu.args());
      gpu.fetch_output(first_.out);
    } else {
      attention(first_, library.options(threads));
    }
    require_close(reference::compare(first_, library.spec(), (rows / kRowsChecked) | 1).output,
                  first_.q.dtype, shape_);
  }

  Trial prepare(const LoadedLibrary& library, int threads) override {
    if (library.is_for_gpu() && !gpu_) gpu_.emplace(first_, library.table(), copies_);
    const auto plan = std::make_shared<Plan>(first_, library.options(threads));
    if (gpu_) {
      return {plan->describe(),
              [this, &gpu = *gpu_, plan] { gpu.run(*plan, next_turn(gpu.args())); }};
    }
    workspace_.resize(std::max(workspace_.size(), plan->workspace_size()));
    return {plan->describe(), [this, plan] { plan->run(next_turn(first_), workspace_); }};
  }

  double useful_flop(const dsl::Spec& spec) const override {
    return 2 * static_cast<double>(shape_.dim + shape_.value_dim) *
           visible_pairs(shape_, spec, first_.params);
  }

  double bytes() const override { return cache_bytes(); }

 private:
  AttentionArgs next_turn(AttentionArgs args) {
    turn_ = (turn_ + 1) % copies_;
    for (attnc_tensor* t : {&args.k, &args.v, &args.k_scales, &args.v_scales}) {
      t->data =
          static_cast<char*>(t->data) + (turn_ * t->shape[0] * t->strides[0] * size_of(t->dtype));
    }
    return args;
  }

  double cache_bytes() const {
    const Shape& s = shape_;
    const int64_t row = ((s.dim + s.value_dim) * size_of(api_type(s.cache_dtype))) +
                        (s.cache_dtype == dsl::DType::i8 ? 8 : 0);
    return static_cast<double>(s.batch * s.kv_heads) * static_cast<double>(s.kv_length * row);
  }

  void scatter_pages(AttentionArgs& args, int64_t pages) {
    page_table_.resize(shape_.batch * pages);
    std::iota(page_table_.begin(), page_table_.end(), 0);
    std::ranges::shuffle(page_table_, tensors_.random());
    kv_lengths_.assign(shape_.batch, runtime::i32(shape_.kv_length));
    args.page_table = page_table_.data();
    args.pages_per_sequence = pages;
    args.kv_lengths = kv_lengths_.data();
  }

  Shape shape_;
  Tensors tensors_;
  std::vector<int32_t> page_table_, kv_lengths_;
  AttentionArgs first_;
  std::optional<GpuProblem> gpu_;
  int64_t copies_ = 1, turn_ = 0;
};

class BackwardWorkload : public Workload {
 public:
  BackwardWorkload(const Shape& s, const ParamValues& params) : shape_(s) {
    const auto queries = [&](attnc_dtype type, int64_t dim) {
      return tensors_.normal(type, {s.batch, s.heads, s.q_length, dim});
    };
    const auto keys = [&](int64_t dim) {
      return tensors_.normal(api_type(s.cache_dtype), {s.batch, s.kv_heads, s.kv_length, dim});
    };
    for (attnc_tensor* t : {&args_.q, &gradients_.d_q}) *t = queries(api_type(s.dtype), s.dim);
    for (attnc_tensor* t : {&args_.k, &gradients_.d_k}) *t = keys(s.dim);
    for (attnc_tensor* t : {&args_.v, &gradients_.d_v}) *t = keys(s.value_dim);
    for (attnc_tensor* t : {&args_.out, &gradients_.d_out})
      *t = queries(args_.q.dtype, s.value_dim);
    args_.lse = queries(ATTNC_F32, 1);
    args_.causal = s.causal ? 1 : 0;
    params.block().attach(args_);
  }

  // A key's gradient needs every query, so the reference checks a corner of the problem.
  void check(const LoadedLibrary& library, int threads) override {
    AttentionArgs a = args_;
    GradientArgs g = gradients_;
    const auto keep = [](attnc_tensor& t, int64_t rows) {
      t.shape[0] = t.shape[1] = 1;
      t.shape[2] = std::min(t.shape[2], rows);
    };
    for (attnc_tensor* t : {&a.q, &a.out, &a.lse, &g.d_out, &g.d_q}) keep(*t, 107);
    for (attnc_tensor* t : {&a.k, &a.v, &g.d_k, &g.d_v}) keep(*t, 283);
    for (const attnc_tensor& t : {g.d_q, g.d_k, g.d_v})
      std::memset(t.data, 0xFF, t.shape[2] * t.shape[3] * size_of(t.dtype));
    attention(a, library.options(threads));
    attention_backward(a, g, library.options(threads));
    require_close(reference::compare_gradients(a, g, library.spec()),
                  std::max(a.q.dtype, a.k.dtype), shape_);
  }

  Trial prepare(const LoadedLibrary& library, int threads) override {
    attention(args_, library.options(threads));
    const auto plan = std::make_shared<Plan>(args_, library.options(threads));
    workspace_.resize(std::max(workspace_.size(), plan->backward_workspace_size()));
    return {plan->describe(), [this, plan] { plan->run_backward(args_, gradients_, workspace_); }};
  }

  double useful_flop(const dsl::Spec& spec) const override {
    return 2 * static_cast<double>((3 * shape_.dim) + (2 * shape_.value_dim)) *
           visible_pairs(shape_, spec, args_.params);
  }

  double bytes() const override {
    return static_cast<double>(shape_.batch * (args_.k.strides[0] + args_.v.strides[0]) *
                               size_of(args_.k.dtype));
  }

 private:
  Shape shape_;
  Tensors tensors_;
  AttentionArgs args_;
  GradientArgs gradients_;
};

class LayerWorkload : public Workload {
 public:
  LayerWorkload(const Shape& s, const ParamValues& params)
      : shape_(s), tokens_(s.batch * s.q_length) {
    const auto weight = [&](int64_t rows, int64_t columns) {
      const attnc_tensor t =
          tensors_.normal(api_type(s.dtype), {1, 1, rows, columns}, 0, 1 / std::sqrt(columns));
      return attnc_dense(t.data, t.dtype, rows, columns);
    };
    config_.heads = s.heads;
    config_.kv_heads = s.kv_heads;
    config_.head_dim = s.dim;
    config_.qkv_weight = weight((s.heads + (2 * s.kv_heads)) * s.dim, s.d_model);
    config_.proj_weight = weight(s.d_model, s.heads * s.dim);
    args_.x =
        static_cast<const float*>(tensors_.normal(ATTNC_F32, {1, 1, tokens_, s.d_model}).data);
    args_.y = static_cast<float*>(tensors_.normal(ATTNC_F32, {1, 1, tokens_, s.d_model}).data);
    args_.batch = s.batch;
    args_.length = s.q_length;
    args_.bidirectional = s.causal ? 0 : 1;
    params.block().attach(args_);
  }

  void check(const LoadedLibrary& library, int threads) override {
    // The reference needs every key of a sequence, so it checks a short call of its own.
    LayerArgs sample = args_;
    sample.batch = 1;
    sample.length = std::min(args_.length, kRowsChecked - 1);
    std::fill_n(sample.y, sample.length * shape_.d_model, NAN);
    Layer(config_, library.options(threads)).run(sample);
    require_close(reference::compare_layer(config_, sample, library.spec()), ATTNC_F32, shape_);
  }

  Trial prepare(const LoadedLibrary& library, int threads) override {
    const auto layer = std::make_shared<Layer>(config_, library.options(threads));
    workspace_.resize(std::max(workspace_.size(), layer->workspace_size(args_)));
    return {layer->describe(), [this, layer] { layer->run(args_, workspace_); }};
  }

  double useful_flop(const dsl::Spec& spec) const override {
    return (2 * static_cast<double>(tokens_) * weights()) +
           (4 * static_cast<double>(shape_.dim) * visible_pairs(shape_, spec, args_.params));
  }

  double bytes() const override {
    return weights() * static_cast<double>(size_of(config_.qkv_weight.dtype));
  }

 private:
  double weights() const {
    return static_cast<double>(shape_.d_model *
                               (config_.qkv_weight.rows + config_.proj_weight.columns));
  }

  Shape shape_;
  int64_t tokens_;
  Tensors tensors_;
  LayerConfig config_;
  LayerArgs args_;
};

}  // namespace

std::unique_ptr<Workload> Workload::make(const Shape& shape, const ParamValues& params) {
  if (shape.d_model != 0) return std::make_unique<LayerWorkload>(shape, params);
  if (shape.backward) return std::make_unique<BackwardWorkload>(shape, params);
  return std::make_unique<AttentionWorkload>(shape, params);
}

double time_calls(const std::function<void()>& run, double seconds) {
  const auto start = std::chrono::steady_clock::now();
  for (int calls = 1;; ++calls) {
    run();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    if (elapsed.count() >= seconds) return elapsed.count() / calls;
  }
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace attnc::tools
