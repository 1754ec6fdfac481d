#include <algorithm>
#include <cmath>
#include "tools/measure/workload_parts.h"
#include "tools/reference/layer.h"

namespace attnc::tools {
namespace {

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
    Layer(config_, library.options(threads, shape_.arithmetic)).run(sample);
    require_close(reference::compare_layer(config_, sample, library.spec()), ATTNC_F32, shape_);
  }

  Trial prepare(const LoadedLibrary& library, int threads) override {
    const auto layer =
        std::make_shared<Layer>(config_, library.options(threads, shape_.arithmetic));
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

std::unique_ptr<Workload> make_layer_workload(const Shape& shape, const ParamValues& params) {
  return std::make_unique<LayerWorkload>(shape, params);
}

}  // namespace attnc::tools
