// The C entry points of the layer and its cache.
#include <attnc/attnc.h>

#include <string>
#include <variant>

#include "runtime/api/caches.h"
#include "runtime/base/error.h"
#include "runtime/base/structs.h"
#include "runtime/call/target.h"
#include "runtime/cpu/layer/layer.h"
#include "runtime/cuda/layer.h"

using namespace attnc::runtime;  // NOLINT(google-build-using-namespace)

struct attnc_layer {
  std::variant<Layer, cuda::Layer> layer;
  std::string description = std::visit([](const auto& l) { return l.describe(); }, layer);
};

struct attnc_cache {
  Cache cache;
};

namespace {

/// Returns the call's cache of either kind, once it has been checked against the layer.
GrowingCache* cache_of(const Layer& layer, const attnc_layer_args& args) {
  require(!(args.cache && args.paged_cache), "cache and paged_cache are both given");
  require(args.paged_cache || !args.sequences, "sequences is given, but paged_cache is null");
  const auto checked = [&](auto& cache) {
    layer.check(cache);
    return static_cast<GrowingCache*>(&cache);
  };
  if (args.cache) return checked(args.cache->cache);
  return args.paged_cache ? checked(args.paged_cache->cache) : nullptr;
}

}  // namespace

attnc_status attnc_layer_create(const attnc_layer_config* config, const attnc_options* options,
                                attnc_layer** layer) {
  return guarded([&] {
    attnc_layer*& result = non_null(layer, "layer");
    const attnc_layer_config given = checked_struct(config, "config");
    result = wants_cuda(options)
                 ? new attnc_layer{cuda::Layer(cuda::Device(checked_options(options)), given)}
                 : new attnc_layer{Layer(Backend(options), given)};
  });
}

void attnc_layer_destroy(attnc_layer* layer) { delete layer; }

const char* attnc_layer_describe(const attnc_layer* layer) {
  return layer ? layer->description.c_str() : "";
}

attnc_status attnc_layer_read_weights(const attnc_layer* layer,
                                      const attnc_unpacked_weights* weights) {
  return guarded([&] {
    const Layer* const on_cpu = std::get_if<Layer>(&non_null(layer, "layer").layer);
    if (!on_cpu) unsupported("a layer on CUDA keeps no copy of its weights; read your own");
    on_cpu->read_weights(checked_struct(weights, "weights"));
  });
}

attnc_status attnc_layer_workspace_size(const attnc_layer* layer, const attnc_layer_args* largest,
                                        size_t* size) {
  return guarded([&] {
    const attnc_layer_args args = checked_struct(largest, "args");
    const auto& either = non_null(layer, "layer").layer;
    const Layer* const on_cpu = std::get_if<Layer>(&either);
    const size_t needed = on_cpu ? on_cpu->workspace_size(args, cache_of(*on_cpu, args))
                                 : std::get<cuda::Layer>(either).workspace_size(args);
    non_null(size, "size") = needed;
  });
}

attnc_status attnc_layer_run(const attnc_layer* layer, const attnc_layer_args* given,
                             void* workspace, size_t workspace_size) {
  return guarded([&] {
    const attnc_layer_args args = checked_struct(given, "args");
    const auto& either = non_null(layer, "layer").layer;
    if (const Layer* const on_cpu = std::get_if<Layer>(&either)) {
      if (args.paged_cache)
        args.paged_cache->cache.select(checked_sequences(args.sequences, args.batch));
      on_cpu->run(args, cache_of(*on_cpu, args), workspace, workspace_size);
    } else {
      std::get<cuda::Layer>(either).run(args, workspace, workspace_size);
    }
  });
}

attnc_status attnc_cache_create(const attnc_layer* layer, int64_t batch, int64_t capacity,
                                attnc_dtype dtype, attnc_cache** cache) {
  return guarded([&] {
    attnc_cache*& result = non_null(cache, "cache");
    const Layer* const on_cpu = std::get_if<Layer>(&non_null(layer, "layer").layer);
    if (!on_cpu) cuda::refuse_cache();
    result = new attnc_cache{on_cpu->make_cache(batch, capacity, dtype)};
  });
}

void attnc_cache_destroy(attnc_cache* cache) { delete cache; }

attnc_status attnc_cache_length(const attnc_cache* cache, int64_t sequence, int64_t* length) {
  return guarded(
      [&] { non_null(length, "length") = non_null(cache, "cache").cache.length(sequence); });
}

attnc_status attnc_cache_truncate(attnc_cache* cache, int64_t sequence, int64_t length) {
  return guarded([&] { non_null(cache, "cache").cache.truncate(sequence, length); });
}

attnc_status attnc_cache_reorder(attnc_cache* cache, const int32_t* sources, int64_t count) {
  return guarded([&] {
    require(count == 0 || (count > 0 && sources), "sources is null, or has a negative count");
    non_null(cache, "cache").cache.reorder({sources, static_cast<size_t>(count)});
  });
}

attnc_status attnc_cache_saved_size(const attnc_cache* cache, size_t* size) {
  return guarded([&] { non_null(size, "size") = non_null(cache, "cache").cache.saved_size(); });
}

attnc_status attnc_cache_save(const attnc_cache* cache, void* bytes, size_t size) {
  return guarded([&] {
    non_null(cache, "cache").cache.save({&non_null(static_cast<std::byte*>(bytes), "bytes"), size});
  });
}

attnc_status attnc_cache_load(const void* bytes, size_t size, const attnc_options* options,
                              attnc_cache** cache) {
  return guarded([&] {
    attnc_cache*& result = non_null(cache, "cache");
    if (wants_cuda(options)) cuda::refuse_cache();
    const std::byte* const first = &non_null(static_cast<const std::byte*>(bytes), "bytes");
    result = new attnc_cache{Cache::load(Backend(options), {first, size})};
  });
}
