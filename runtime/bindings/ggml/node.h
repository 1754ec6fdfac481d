// One of ggml's fused attentions, as the arguments of attnc's.
#pragma once

#include <ggml.h>

#include <attnc/attnc.hpp>
#include <cstdint>
#include <vector>

namespace attnc::ggml {

/// Whether attnc computes exactly this node. Its tensors need no data yet.
bool is_expressible(const ggml_tensor& node);

/// Keeps its lists from one node to the next, so that it seldom allocates.
class Arguments {
 public:
  /// The node must be expressible. The result is valid until the next call.
  const AttentionArgs& of(const ggml_tensor& node);

 private:
  void set_slopes(float max_bias);
  void set_lengths(const ggml_tensor& mask);
  void set_pages(const ggml_tensor& rows);

  AttentionArgs args_;
  std::vector<float> slopes_;
  std::vector<int32_t> lengths_, pages_;
};

}  // namespace attnc::ggml
