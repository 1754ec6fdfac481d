#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>
#include "runtime/base/range.h"
#include "tools/measure/gpu.h"
#include "tools/measure/workload_parts.h"

namespace attnc::tools {
namespace {

class AttentionWorkload : public Workload {
 public:
  AttentionWorkload(const Shape& s, const ParamValues& params) : shape_(s) {
    // In a model, the other layers evict a KV cache from the CPU's caches between two of its uses.
    // So decode rotates among enough copies to do the same.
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
    args.v = s.latent ? args.k : cache(api_type(s.cache_dtype), s.value_dim, 0, quantised ? 25 : 1);
    args.v.shape[3] = s.value_dim;
    if (quantised) {
      args.k_scales = cache(ATTNC_F32, 1, 0.04, 0.004);
      args.v_scales = s.latent ? args.k_scales : cache(ATTNC_F32, 1, 0.04, 0.004);
    }
    args.causal = s.causal ? 1 : 0;
    params.block().attach(args);
    if (s.page_size != 0) scatter_pages(args, pages);
    if (s.chosen != 0) choose_keys(args);
    first_ = args;
    copies_ = copies;
  }

  void check(const LoadedLibrary& library, int threads) override {
    const int64_t rows = shape_.batch * shape_.heads * shape_.q_length;
    std::memset(first_.out.data, 0xFF, rows * shape_.value_dim * size_of(first_.out.dtype));
    if (library.is_for_gpu()) {
      GpuProblem& gpu = gpu_.emplace(first_, library.table(), copies_);
      gpu.run(Plan(first_, library.options(threads, shape_.arithmetic)), gpu.args());
      gpu.fetch_output(first_.out);
    } else {
      attention(first_, library.options(threads, shape_.arithmetic));
    }
    require_close(reference::compare(first_, library.spec(), (rows / kRowsChecked) | 1).output,
                  first_.q.dtype, shape_);
  }

  Trial prepare(const LoadedLibrary& library, int threads) override {
    if (library.is_for_gpu() && !gpu_) gpu_.emplace(first_, library.table(), copies_);
    const auto plan = std::make_shared<Plan>(first_, library.options(threads, shape_.arithmetic));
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

  double bytes() const override {
    const Shape& s = shape_;
    if (s.chosen == 0) return cache_bytes();
    return cache_bytes() * static_cast<double>(s.chosen * s.q_length) /
           static_cast<double>(s.kv_length);
  }

 private:
  AttentionArgs next_turn(AttentionArgs args) {
    turn_ = (turn_ + 1) % copies_;
    if (turn_ == 0) round_ = (round_ + 1) % rounds_;
    if (args.indices) args.indices += round_ * std::ssize(indices_) / rounds_;
    for (attnc_tensor* t : {&args.k, &args.v, &args.k_scales, &args.v_scales}) {
      t->data =
          static_cast<char*>(t->data) + (turn_ * t->shape[0] * t->strides[0] * size_of(t->dtype));
    }
    return args;
  }

  double cache_bytes() const {
    const Shape& s = shape_;
    const auto bytes = [&](int64_t width) {
      return bytes_in(kernel_type(s.cache_dtype), width) +
             (s.cache_dtype == dsl::DType::i8 ? 4 : 0);
    };
    const int64_t row = bytes(s.dim) + (s.latent ? 0 : bytes(s.value_dim));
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

  /// A call reads so little of a cache that the chosen keys of all its copies would stay in L3. So
  /// each round of the copies takes other lists.
  void choose_keys(AttentionArgs& args) {
    const Shape& s = shape_;
    std::vector<int32_t> keys(s.kv_length);
    std::iota(keys.begin(), keys.end(), 0);
    std::ranges::shuffle(keys, tensors_.random());
    rounds_ = s.q_length <= 16 ? s.kv_length / s.chosen : 1;
    for (int64_t list = 0; list < rounds_ * s.batch * s.q_length; ++list) {
      const int64_t first =
          ((list / (s.batch * s.q_length)) * s.chosen) + (list % (s.batch * s.q_length) * 7919);
      for (int64_t n = 0; n < s.chosen; ++n) indices_.push_back(keys[(first + n) % s.kv_length]);
    }
    args.indices = indices_.data();
    args.index_heads = 1;
    args.index_count = s.chosen;
  }

  Shape shape_;
  Tensors tensors_;
  std::vector<int32_t> page_table_, kv_lengths_, indices_;
  AttentionArgs first_;
  std::optional<GpuProblem> gpu_;
  int64_t copies_ = 1, turn_ = 0, rounds_ = 1, round_ = 0;
};

}  // namespace

std::unique_ptr<Workload> make_attention_workload(const Shape& shape, const ParamValues& params) {
  return std::make_unique<AttentionWorkload>(shape, params);
}

}  // namespace attnc::tools
