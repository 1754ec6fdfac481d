// The whole layer: its heads, of one of two kinds, and then the gates and the output product.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "runtime/cpu/cache/layer_cache.h"
#include "runtime/cpu/cache/paged_cache.h"
#include "runtime/cpu/layer/latent_attention.h"
#include "runtime/cpu/layer/ordinary_attention.h"

namespace attnc::runtime {

class Layer {
 public:
  Layer(const Backend& backend, const attnc_layer_config& config);

  Cache make_cache(int64_t batch, int64_t capacity, attnc_dtype type) const;
  std::string describe() const;
  void read_weights(const attnc_unpacked_weights& out) const;

  /// These fail unless this layer can use the cache.
  void check(const Cache& cache) const;
  void check(const PagedCache& cache) const;

  size_t workspace_size(const attnc_layer_args& args, GrowingCache* cache) const;
  void run(const attnc_layer_args& args, GrowingCache* cache, void* workspace, size_t size) const;

 private:
  /// Each kind has a Call, which carves its workspace and writes the heads' outputs. It has
  /// `check`, which writes nothing, and the first three steps of `take_steps`.
  using Heads = std::variant<OrdinaryAttention, LatentAttention>;

  template <class Kind>
  class Call;

  Heads make_heads(const attnc_layer_config& config) const;
  CacheStorage::Sizes cache_sizes() const;

  LayerShape shape_;
  Selection selection_;
  Heads heads_;
  std::optional<Linear> gate_;
  Linear proj_;
};

}  // namespace attnc::runtime
