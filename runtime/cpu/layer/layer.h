// The whole layer: one QKV product, attention on its result in place, and the output product.
#pragma once

#include <attnc/attnc.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "runtime/call/layer_shape.h"
#include "runtime/cpu/cache/paged_cache.h"
#include "runtime/cpu/dispatch.h"
#include "runtime/cpu/layer/cache.h"
#include "runtime/cpu/layer/linear.h"
#include "runtime/cpu/layer/rotary.h"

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

  size_t workspace_size(const attnc_layer_args& args, const GrowingCache* cache) const;
  void run(const attnc_layer_args& args, GrowingCache* cache, void* workspace, size_t size) const;

 private:
  class Call;

  Arithmetic permitted(attnc_dtype input) const;
  Selection selection_for(const GrowingCache* cache, attnc_dtype input) const;

  LayerShape shape_;
  Selection selection_;
  Rotary rotary_;
  Linear qkv_, proj_;
};

}  // namespace attnc::runtime
