// The heads of a usual layer: one QKV product, and attention on its result in place.
#pragma once

#include <attnc/attnc.h>

#include "runtime/cpu/layer/run.h"

namespace attnc::runtime {

class SelfAttention {
 public:
  SelfAttention(const Backend& backend, const attnc_layer_config& config, const LayerShape& shape);

  void unpack(const attnc_layer_config& outputs) const { qkv_.unpack(outputs); }

  class Call {
   public:
    Call(Arena& arena, const SelfAttention& layer, const Run& run, RowView<float> out);

    NewTokens appended() const { return run_.batch; }
    void check() const;
    void compute() const;

   private:
    Plan plan_for(const HeadMap::Bundle& bundle) const;
    Problem problem_for(const HeadMap::Bundle& bundle) const;
    void finish_projection() const;

    const SelfAttention& layer_;
    const Run& run_;
    RowView<float> qkv_, out_;
    std::byte* workspace_;
  };

 private:
  Rotary rotary_;
  Norm q_norm_, k_norm_;
  Linear qkv_;
};

}  // namespace attnc::runtime
