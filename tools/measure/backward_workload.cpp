#include <algorithm>
#include <cstring>
#include "tools/measure/workload_parts.h"
#include "tools/reference/gradient.h"

namespace attnc::tools {
namespace {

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

  // A key's gradient needs every query, so the reference checks a smaller slice of the problem.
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
    attention(a, library.options(threads, shape_.arithmetic));
    attention_backward(a, g, library.options(threads, shape_.arithmetic));
    require_close(reference::compare_gradients(a, g, library.spec()),
                  std::max(a.q.dtype, a.k.dtype), shape_);
  }

  Trial prepare(const LoadedLibrary& library, int threads) override {
    attention(args_, library.options(threads, shape_.arithmetic));
    const auto plan = std::make_shared<Plan>(args_, library.options(threads, shape_.arithmetic));
    workspace_.resize(
        std::max(workspace_.size(), plan->backward_workspace_size(args_, gradients_)));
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

}  // namespace

std::unique_ptr<Workload> make_backward_workload(const Shape& shape, const ParamValues& params) {
  return std::make_unique<BackwardWorkload>(shape, params);
}

}  // namespace attnc::tools
