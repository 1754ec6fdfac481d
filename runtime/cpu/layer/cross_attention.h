// The heads of a layer whose keys and values come from a context, or from a cache of them.
#pragma once

#include <attnc/attnc.h>

#include "runtime/cpu/layer/run.h"

namespace attnc::runtime {

class CrossAttention {
 public:
  CrossAttention(const Backend& backend, const attnc_layer_config& config, const LayerShape& shape);

  void unpack(const attnc_layer_config& outputs) const {
    q_.unpack(outputs);
    kv_.unpack(outputs);
  }

  class Call {
   public:
    Call(Arena& arena, const CrossAttention& layer, const Run& run, RowView<float> out);

    NewTokens appended() const { return context_; }
    void check() const;
    void compute() const;

   private:
    Plan plan_for(const HeadMap::Bundle& bundle) const;
    Problem problem_for(const HeadMap::Bundle& bundle) const;
    void project_context() const;

    const CrossAttention& layer_;
    const Run& run_;
    NewTokens context_;
    Activations activations_;
    RowView<float> q_, kv_, out_;
    std::byte* workspace_;
  };

 private:
  Norm q_norm_, k_norm_;
  Linear q_, kv_;
};

}  // namespace attnc::runtime
