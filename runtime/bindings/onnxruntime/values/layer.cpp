#include "runtime/bindings/onnxruntime/values/layer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace attnc::ort {
namespace {

constexpr size_t kOutput = 3;
constexpr std::array kWeights = {&LayerConfig::q_weight, &LayerConfig::k_weight,
                                 &LayerConfig::v_weight, &LayerConfig::proj_weight};
constexpr std::array kBiases = {&LayerConfig::q_bias, &LayerConfig::k_bias, &LayerConfig::v_bias,
                                &LayerConfig::proj_bias};
constexpr std::array kUnpacked = {&UnpackedWeights::q_weight, &UnpackedWeights::k_weight,
                                  &UnpackedWeights::v_weight, &UnpackedWeights::proj_weight};

/// The pending product whose neighbouring columns these heads are, or null.
const Projected* product_behind(const Tensor& heads) {
  const auto* const product = heads.source<Projected>();
  if (!product || !product->x.is_whole() || heads.factor != 1) return nullptr;
  const Shape& n = heads.shape();
  const int64_t width = product->weight.extent(1);
  const int64_t column = heads.layout.offset();
  const bool has_every_token = n[0] * n[2] * width == heads.storage->size;
  return has_every_token && column + (n[1] * n[3]) <= width &&
                 heads.layout == Layout(n, {n[2] * width, n[3], width, 1}, column)
             ? product
             : nullptr;
}

/// A layer can only be causal or not.
bool suits_a_layer(const Band& band, int64_t keys, bool cross) {
  const auto are_all = [](const std::vector<int32_t>& values, int64_t value) {
    return std::ranges::count(values, value) == std::ssize(values);
  };
  return band.left < 0 && are_all(band.lengths, keys) &&
         (cross ? band.right < 0 : band.right <= 0 && are_all(band.offsets, 0));
}

/// How many keys are hidden at the start and at the end of each sequence. `starts` may be empty.
std::vector<int32_t> padding_of(const std::vector<int32_t>& starts,
                                const std::vector<int32_t>& ends, int64_t keys) {
  std::vector<int32_t> padding;
  for (size_t b = 0; b < ends.size(); ++b) {
    padding.push_back(starts.empty() ? 0 : starts[b]);
    padding.push_back(static_cast<int32_t>(keys - ends[b]));
  }
  return padding;
}

}  // namespace

struct WholeLayer::Parts {
  const Attention* attention;
  std::array<const Projected*, 4> products;
  LayerForm form;
};

std::optional<WholeLayer::Parts> WholeLayer::parts_of(const Tensor& result) {
  const auto* const out = result.source<Projected>();
  if (!out || !result.is_whole() || !out->x.is_whole()) return std::nullopt;
  const auto* const attention = out->x.source<Attention>();
  if (!attention) return std::nullopt;
  const Scores& s = attention->scores;
  const Tensor& v = attention->v;
  const std::array products = {product_behind(s.q), product_behind(s.k), product_behind(v), out};
  if (std::ranges::count(products, nullptr) > 0) return std::nullopt;

  const Tensor& x = products[0]->x;
  const bool cross = products[1]->x.storage != x.storage;
  const bool one_source = products[1]->x.storage == products[2]->x.storage &&
                          products[1]->x.extent(-1) == products[2]->x.extent(-1) &&
                          (cross || products[1]->x.extent(-1) == x.extent(-1));
  const Shape joins_the_heads = {s.q.extent(1) * s.q.extent(3), x.extent(-1)};
  if (!one_source || out->weight.shape() != joins_the_heads || v.extent(3) != s.q.extent(3) ||
      !s.fit() || attention->sinks || !suits_a_layer(attention->band, v.extent(2), cross))
    return std::nullopt;
  return Parts{attention,
               products,
               {.heads = s.q.extent(1),
                .kv_heads = v.extent(1),
                .dim = v.extent(3),
                .columns = {s.q.layout.offset(), s.k.layout.offset(), v.layout.offset()},
                .scale = s.scale,
                .softcap = s.softcap,
                .cross = cross}};
}

int64_t WholeLayer::width_of(size_t part) const {
  if (part == kOutput) return matrices_[part].layout.shape()[1];
  return (part == 0 ? form_.heads : form_.kv_heads) * form_.dim;
}

// The gain is the root of Gershgorin's bound on the eigenvalues of each head's Gram matrix.
WholeLayer::Stretch WholeLayer::stretch_of(const Tensor& matrix, const std::optional<Tensor>& bias,
                                           int64_t dim) {
  const int64_t heads = matrix.extent(1) / dim;
  float largest = 0;
  for (int64_t h = 0; h < heads; ++h) {
    const Tensor head = matrix.sliced(1, h * dim, dim);
    const List<Number> gram = numbers_in(project(head.swapped(0, 1).as_floats(), head));
    for (auto row = gram.begin(); row != gram.end(); row += dim) {
      const auto add = [](float sum, Number x) { return sum + std::abs(static_cast<float>(x)); };
      largest = std::max(largest, std::accumulate(row, row + dim, 0.0f, add));
    }
  }
  return {std::sqrt(largest), bias ? longest_row(bias->reshaped({heads, dim})) : 0};
}

WholeLayer::WholeLayer(const Tensor& example, const Options& options) {
  const std::optional<Parts> parts = parts_of(example);
  if (!parts) refuse("the projections do not make a layer");
  form_ = parts->form;
  LayerConfig config;
  config.heads = form_.heads;
  config.kv_heads = form_.kv_heads;
  config.head_dim = form_.dim;
  config.has_scale = 1;
  config.scale = form_.scale;
  config.softcap = form_.softcap;
  config.cross = form_.cross;
  config.bidirectional = !form_.cross;
  for (size_t part = 0; part < matrices_.size(); ++part) {
    const Projected& product = *parts->products[part];
    matrices_[part] = {product.weight.storage.get(), product.weight.type, product.weight.layout};
    const int64_t first = part == kOutput ? 0 : form_.columns[part];
    const Tensor matrix = product.weight.sliced(1, first, width_of(part));
    config.*kWeights[part] = as_weight(matrix);
    std::optional<Tensor> bias;
    if (product.bias) {
      bias = product.bias->sliced(0, first, width_of(part));
      config.*kBiases[part] = attnc_dense(bias->data(), dtype_of(bias->type), 1, bias->size());
    }
    if (part < stretches_.size()) stretches_[part] = stretch_of(matrix, bias, form_.dim);
  }

  // Only what the layer holds can be unpacked again, so it must hold all of each matrix.
  for (const Matrix& matrix : matrices_) {
    std::vector<bool> held(matrix.layout.shape()[1]);
    for (size_t part = 0; part < matrices_.size(); ++part) {
      if (matrices_[part].storage != matrix.storage) continue;
      require(matrices_[part].layout == matrix.layout, "a weight is used in two ways");
      std::fill_n(held.begin() + (part == kOutput ? 0 : form_.columns[part]), width_of(part), true);
    }
    require(std::ranges::count(held, false) == 0, "some columns of a weight are not used");
  }
  layer_ = std::make_unique<Layer>(config, options);
}

bool WholeLayer::write(const Tensor& result, void* to) const {
  const std::optional<Parts> parts = parts_of(result);
  if (!parts || parts->form != form_ || parts->attention->v.size() == 0) return false;
  const Scores& scores = parts->attention->scores;
  const auto bound = [&] {
    const auto longest = [&](size_t part) {
      const auto [gain, offset] = stretches_[part];
      return (gain * longest_row(parts->products[part]->x)) + offset;
    };
    return form_.softcap > 0 ? form_.softcap : std::abs(form_.scale) * longest(0) * longest(1);
  };
  const Masking masking(scores.terms, parts->attention->band, scores.shape(), bound);
  const int64_t keys = scores.k.extent(2);
  const Band& band = masking.band();
  const bool causal = !form_.cross && band.right == 0;
  const bool has_window = band.left >= 0 || (band.right >= 0 && !causal);
  const std::vector<int32_t> starts = causal ? std::vector<int32_t>() : masking.starts();
  const std::vector<int32_t> padding = padding_of(starts, band.lengths, keys);
  std::optional<Tensor> mask;
  if (has_window || (!masking.band_suffices() && starts.empty()))
    mask = masking.mask().expanded(scores.shape());

  LayerArgs args;
  args.x = reinterpret_cast<const float*>(parts->products[0]->x.data());
  args.y = static_cast<float*>(to);
  args.dtype = dtype_of(result.type);
  args.batch = scores.q.extent(0);
  args.length = scores.q.extent(2);
  if (form_.cross) {
    args.context = parts->products[1]->x.data();
    args.context_length = keys;
  }
  args.causal = causal;
  if (std::ranges::max(padding) > 0) args.padding = padding.data();
  if (mask) args.mask = mask->view();
  const size_t bytes = layer_->workspace_size(args);
  layer_->run(args, allocate(bytes).get(), bytes);
  return true;
}

class WholeLayer::Unpacked : public Source {
 public:
  Unpacked(const WholeLayer& whole, const Storage* storage) : whole_(whole), storage_(storage) {}

  void write(void* to) const override {
    for (size_t part = 0; part < whole_.matrices_.size(); ++part) {
      const auto& [storage, type, layout] = whole_.matrices_[part];
      if (storage != storage_) continue;
      const int64_t width = whole_.width_of(part);
      const Tensor rows = Tensor::allocated(type, {width, layout.shape()[0]});
      UnpackedWeights wanted;
      wanted.*kUnpacked[part] = rows.reshaped(joined({1, 1}, rows.shape())).view();
      whole_.layer_->read_weights(wanted);
      const int64_t first = part == kOutput ? 0 : whole_.form_.columns[part];
      copy(rows.swapped(0, 1),
           Tensor::at(to, type, layout.shape()).with(layout).sliced(1, first, width));
    }
  }

 private:
  const WholeLayer& whole_;
  const Storage* storage_;
};

std::shared_ptr<const Source> WholeLayer::source_of(const Storage* storage) const {
  if (std::ranges::count(matrices_, storage, &Matrix::storage) == 0) return nullptr;
  return std::make_shared<Unpacked>(*this, storage);
}

}  // namespace attnc::ort
