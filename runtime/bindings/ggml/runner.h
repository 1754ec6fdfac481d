// Runs the nodes of one of ggml's back ends, on plans and a workspace that it keeps.
#pragma once

#include <array>
#include <attnc/attnc.hpp>
#include <cstdint>
#include <map>
#include <optional>

#include "runtime/bindings/ggml/node.h"
#include "runtime/bindings/ggml/permissions.h"

namespace attnc::ggml {

class Runner {
 public:
  explicit Runner(Permissions permissions);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  /// Returns the plan that ran. Throws attnc::Error and std::bad_alloc.
  const Plan& run(const ggml_tensor& node, int32_t threads);

 private:
  /// The threads, the types of keys and of values, the two counts of heads and the two dimensions.
  using Signature = std::array<int64_t, 7>;

  struct Entry {
    std::array<int64_t, 3> room{};  // for sequences, queries and keys
    std::optional<Plan> plan;
  };

  const Plan& plan_for(const AttentionArgs& args);

  Permissions permissions_;
  int32_t threads_ = 1;  // of the call that is running, for the plans' executors
  Arguments arguments_;
  std::map<Signature, Entry> plans_;
  Workspace workspace_;
};

}  // namespace attnc::ggml
