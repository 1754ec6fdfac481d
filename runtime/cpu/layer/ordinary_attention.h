// The heads of a layer that projects its keys and values from x or a context, or borrows them.
#pragma once

#include <attnc/attnc.h>

#include <optional>

#include "runtime/cpu/layer/run.h"

namespace attnc::runtime {

class OrdinaryAttention {
 public:
  OrdinaryAttention(const Backend& backend, const attnc_layer_config& config,
                    const LayerShape& shape);

  void unpack(const attnc_layer_config& outputs) const {
    of_x_.unpack(outputs);
    if (of_context_) of_context_->unpack(outputs);
  }

  class Call {
   public:
    Call(Arena& arena, const OrdinaryAttention& layer, const Run& run, RowView<float> out);

    void check() const;
    void project_inputs() const;
    void place() const;
    void attend(const HeadMap::Bundle& bundle) const {
      run_.attend(plan_for(bundle), problem_for(bundle), workspace_);
    }

   private:
    bool is_cross() const { return layer_.of_context_.has_value(); }
    Plan plan_for(const HeadMap::Bundle& bundle) const;
    Problem problem_for(const HeadMap::Bundle& bundle) const;

    const OrdinaryAttention& layer_;
    const Run& run_;
    int64_t first_key_;  // The keys' first column among the outputs of their projection.
    RowView<float> q_, projected_sources_, kv_, out_;
    std::byte* workspace_;
  };

 private:
  Rotary rotary_;
  Norm q_norm_, k_norm_, v_norm_;
  Linear of_x_;  // It makes the queries, and in self-attention the keys and values too.
  std::optional<Linear> of_context_;
};

}  // namespace attnc::runtime
