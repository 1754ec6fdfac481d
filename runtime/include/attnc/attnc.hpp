// C++17 wrappers that add ownership and exceptions to attnc.h, which documents the arguments.
#pragma once

#include <attnc/attnc.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

namespace attnc {

class ATTNC_API Error : public std::runtime_error {
 public:
  explicit Error(attnc_status status) : std::runtime_error(attnc_last_error()), status_(status) {}
  attnc_status status() const { return status_; }

 private:
  attnc_status status_;
};

inline void check(attnc_status status) {
  if (status != ATTNC_OK) throw Error(status);
}

namespace detail {

template <class C>
struct Sized : C {
  Sized() : C() { this->struct_size = sizeof(C); }
};

template <class C>
using Handle = std::unique_ptr<C, void (*)(C*)>;

template <class C, class Create, class... Arguments>
Handle<C> make(Create create, void (*destroy)(C*), Arguments... arguments) {
  C* created = nullptr;
  check(create(arguments..., &created));
  return {created, destroy};
}

}  // namespace detail

/// The C structs, already initialised.
using Options = detail::Sized<attnc_options>;
using AttentionArgs = detail::Sized<attnc_attention_args>;
using GradientArgs = detail::Sized<attnc_gradient_args>;
using WeightsArgs = detail::Sized<attnc_weights_args>;
using StatisticsArgs = detail::Sized<attnc_statistics_args>;
using MergeArgs = detail::Sized<attnc_merge_args>;
using QuantizeArgs = detail::Sized<attnc_quantize_args>;
using PagedCacheConfig = detail::Sized<attnc_paged_cache_config>;
using RotaryScaling = detail::Sized<attnc_rotary_scaling>;
using LayerConfig = detail::Sized<attnc_layer_config>;
using UnpackedWeights = detail::Sized<attnc_unpacked_weights>;
using LayerArgs = detail::Sized<attnc_layer_args>;

using Workspace = std::vector<std::byte>;

inline void attention(const AttentionArgs& args, const Options& options = {}) {
  check(attnc_attention(&args, &options));
}

inline void attention_backward(const AttentionArgs& args, const GradientArgs& gradients,
                               const Options& options = {}) {
  check(attnc_attention_backward(&args, &gradients, &options));
}

inline void attention_weights(const AttentionArgs& args, const WeightsArgs& selection,
                              const Options& options = {}) {
  check(attnc_attention_weights(&args, &selection, &options));
}

inline void attention_statistics(const AttentionArgs& args, const StatisticsArgs& statistics,
                                 const Options& options = {}) {
  check(attnc_attention_statistics(&args, &statistics, &options));
}

inline void merge(const MergeArgs& args, const Options& options = {}) {
  check(attnc_merge(&args, &options));
}

inline void quantize(const QuantizeArgs& args, const Options& options = {}) {
  check(attnc_quantize(&args, &options));
}

class Plan {
 public:
  explicit Plan(const AttentionArgs& largest, const Options& options = {})
      : plan_(detail::make(attnc_plan_create, attnc_plan_destroy, &largest, &options)) {}

  const char* describe() const { return attnc_plan_describe(get()); }
  size_t workspace_size() const { return attnc_plan_workspace_size(get()); }
  Workspace workspace() const { return Workspace(workspace_size()); }
  void run(const AttentionArgs& args, Workspace& workspace) const {
    run(args, workspace.data(), workspace.size());
  }
  /// Takes the workspace as a pointer, so it may be on a GPU.
  void run(const AttentionArgs& args, void* workspace, size_t size) const {
    check(attnc_plan_run(get(), &args, workspace, size));
  }

  size_t backward_workspace_size(const AttentionArgs& args, const GradientArgs& gradients) const {
    size_t size = 0;
    check(attnc_plan_gradients_workspace_size(get(), &args, &gradients, &size));
    return size;
  }
  Workspace backward_workspace(const AttentionArgs& args, const GradientArgs& gradients) const {
    return Workspace(backward_workspace_size(args, gradients));
  }
  void run_backward(const AttentionArgs& args, const GradientArgs& gradients,
                    Workspace& workspace) const {
    run_backward(args, gradients, workspace.data(), workspace.size());
  }
  void run_backward(const AttentionArgs& args, const GradientArgs& gradients, void* workspace,
                    size_t size) const {
    check(attnc_plan_run_backward(get(), &args, &gradients, workspace, size));
  }

  const attnc_plan* get() const { return plan_.get(); }

 private:
  detail::Handle<attnc_plan> plan_;
};

class PagedCache {
 public:
  using Sequence = attnc_sequence;

  explicit PagedCache(const PagedCacheConfig& config, const Options& options = {})
      : cache_(
            detail::make(attnc_paged_cache_create, attnc_paged_cache_destroy, &config, &options)) {}

  Sequence create() { return ask(attnc_sequence_create); }
  Sequence fork(Sequence parent) { return ask(attnc_sequence_fork, parent); }
  void append(Sequence sequence, const attnc_tensor& k, const attnc_tensor& v) {
    check(attnc_sequence_append(get(), sequence, &k, &v));
  }
  /// This form is for a latent cache.
  void append(Sequence sequence, const attnc_tensor& k) {
    check(attnc_sequence_append(get(), sequence, &k, nullptr));
  }
  void truncate(Sequence sequence, int64_t length) {
    check(attnc_sequence_truncate(get(), sequence, length));
  }
  void release(Sequence sequence) { check(attnc_sequence_release(get(), sequence)); }

  int64_t length(Sequence sequence) const { return ask(attnc_sequence_length, sequence); }
  int64_t free_pages() const { return ask(attnc_paged_cache_free_pages); }

  void attention(const std::vector<Sequence>& sequences, const AttentionArgs& args,
                 const Options& options = {}) {
    check(attnc_paged_cache_attention(get(), sequences.data(),
                                      static_cast<int64_t>(sequences.size()), &args, &options));
  }

  attnc_paged_cache* get() { return cache_.get(); }

 private:
  template <class Function, class... Arguments>
  int64_t ask(Function function, Arguments... arguments) const {
    int64_t answer = 0;
    check(function(cache_.get(), arguments..., &answer));
    return answer;
  }

  detail::Handle<attnc_paged_cache> cache_;
};

namespace detail {

inline LayerConfig copy_of(const attnc_layer_config& theirs) {
  LayerConfig config;
  // The runtime may be older than this header.
  const size_t size = std::min(theirs.struct_size, config.struct_size);
  std::memcpy(static_cast<attnc_layer_config*>(&config), &theirs, size);
  config.struct_size = sizeof(attnc_layer_config);
  return config;
}

}  // namespace detail

/// A folder with config.json and safetensors.
class Model {
 public:
  explicit Model(const char* folder)
      : model_(detail::make(attnc_model_open, attnc_model_destroy, folder)) {}

  int64_t layers(const char* part = nullptr) const {
    int64_t count = 0;
    check(attnc_model_layers(model_.get(), part, &count));
    return count;
  }

  /// The configuration points into this object, and lives until the next read.
  LayerConfig read(int64_t layer, const char* part = nullptr) {
    const attnc_layer_config* config = nullptr;
    check(attnc_model_read(model_.get(), part, layer, &config));
    return detail::copy_of(*config);
  }

 private:
  detail::Handle<attnc_model> model_;
};

/// A layer's weights, copied without some of its heads.
class Pruned {
 public:
  Pruned(const LayerConfig& config, const std::vector<int32_t>& heads)
      : pruned_(detail::make(attnc_prune, attnc_pruned_destroy, &config, heads.data(),
                             static_cast<int64_t>(heads.size()))) {}

  /// The configuration points into this object, so it must not outlive it.
  LayerConfig config() const { return detail::copy_of(*attnc_pruned_config(pruned_.get())); }

 private:
  detail::Handle<attnc_pruned> pruned_;
};

class Layer {
 public:
  explicit Layer(const LayerConfig& config, const Options& options = {})
      : layer_(detail::make(attnc_layer_create, attnc_layer_destroy, &config, &options)) {}

  const char* describe() const { return attnc_layer_describe(get()); }
  size_t workspace_size(const LayerArgs& largest) const {
    size_t size = 0;
    check(attnc_layer_workspace_size(get(), &largest, &size));
    return size;
  }
  Workspace workspace(const LayerArgs& largest) const { return Workspace(workspace_size(largest)); }
  void run(const LayerArgs& args, Workspace& workspace) const {
    run(args, workspace.data(), workspace.size());
  }
  /// Takes the workspace as a pointer, so it may be on a GPU.
  void run(const LayerArgs& args, void* workspace, size_t size) const {
    check(attnc_layer_run(get(), &args, workspace, size));
  }
  /// Allocates its own workspace.
  void run(const LayerArgs& args) const { run(args, nullptr, 0); }
  void read_weights(const UnpackedWeights& weights) const {
    check(attnc_layer_read_weights(get(), &weights));
  }
  const attnc_layer* get() const { return layer_.get(); }

 private:
  detail::Handle<attnc_layer> layer_;
};

class Projection {
 public:
  explicit Projection(const attnc_matrix& weight, const Options& options = {})
      : projection_(
            detail::make(attnc_projection_create, attnc_projection_destroy, &weight, &options)) {}

  void run(const float* x, float* y, int64_t rows) const {
    check(attnc_projection_run(projection_.get(), x, y, rows));
  }

 private:
  detail::Handle<attnc_projection> projection_;
};

class Cache {
 public:
  Cache(const Layer& layer, int64_t batch, int64_t capacity, attnc_dtype dtype = ATTNC_F32)
      : cache_(detail::make(attnc_cache_create, attnc_cache_destroy, layer.get(), batch, capacity,
                            dtype)) {}
  /// Sequence b is a copy of the other's sequence `sources[b]`.
  Cache(const Cache& other, const std::vector<int32_t>& sources, int64_t capacity)
      : cache_(detail::make(attnc_cache_select, attnc_cache_destroy, other.cache_.get(),
                            sources.data(), static_cast<int64_t>(sources.size()), capacity)) {}
  /// Loads what `save` wrote.
  Cache(const void* bytes, size_t size, const Options& options = {})
      : cache_(detail::make(attnc_cache_load, attnc_cache_destroy, bytes, size, &options)) {}

  size_t saved_size() const {
    size_t size = 0;
    check(attnc_cache_saved_size(cache_.get(), &size));
    return size;
  }
  void save(void* bytes, size_t size) const { check(attnc_cache_save(cache_.get(), bytes, size)); }

  int64_t length(int64_t sequence) const {
    int64_t length = 0;
    check(attnc_cache_length(cache_.get(), sequence, &length));
    return length;
  }
  void truncate(int64_t sequence, int64_t length) {
    check(attnc_cache_truncate(get(), sequence, length));
  }
  void reorder(const std::vector<int32_t>& sources) {
    check(attnc_cache_reorder(get(), sources.data(), static_cast<int64_t>(sources.size())));
  }
  void read(const attnc_tensor& k, const attnc_tensor& v) const {
    check(attnc_cache_read(cache_.get(), &k, &v));
  }
  attnc_cache* get() { return cache_.get(); }

 private:
  detail::Handle<attnc_cache> cache_;
};

}  // namespace attnc
