// The heads of a layer whose keys and values are all made from one short row for each token.
#pragma once

#include <attnc/attnc.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/cpu/layer/run.h"

namespace attnc::runtime {

/// A sequence takes one of two forms. *Expanded*, each head's keys and values are made. *Absorbed*,
/// the key's weight is applied to the query instead, and the value's to the output, so all heads
/// read the cache's rows as they are. That takes more arithmetic for each key, but none for old
/// ones.
class LatentAttention {
 public:
  LatentAttention(const Backend& backend, const attnc_layer_config& config,
                  const LayerShape& shape);

  void unpack(const attnc_layer_config& outputs) const;

  class Call {
   public:
    Call(Arena& arena, const LatentAttention& layer, const Run& run, RowView<float> out);

    void check() const;
    void project_inputs() const;
    void place() const;
    /// Each head has a key of its own, so all are one bundle.
    void attend(const HeadMap::Bundle& all) const;

   private:
    enum class Form : uint8_t { expanded, absorbed };

    Form form_of(int64_t b) const;
    Plan plan_for(Form form) const;
    attnc_attention_args call_for(Form form) const;
    void attend(Form form) const;

    /// Calls `visit(head, rows)` on the executor's threads, for the rows of x that take this form.
    template <class Visit>
    void for_each_head(Form form, Visit visit) const;
    void expand() const;
    void absorb() const;

    const LatentAttention& layer_;
    const Run& run_;
    const LayerShape& shape_;
    RowView<float> low_queries_, q_, latent_, out_;
    RowView<float> k_, v_;                    // of the expanded form
    RowView<float> absorbed_q_, latent_out_;  // of the other
    int32_t* lengths_;
    std::byte* workspace_ = nullptr;
  };

 private:
  struct Head {
    Linear key, key_transposed, value;
  };

  Rotary rotary_;
  Norm q_norm_, kv_norm_;
  std::optional<Linear> q_down_;
  Linear q_, kv_down_;
  std::vector<Head> heads_;
};

}  // namespace attnc::runtime
