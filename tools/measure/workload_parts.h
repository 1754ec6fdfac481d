// What the kinds of workload share.
#pragma once

#include <deque>
#include <random>
#include <vector>

#include "runtime/base/arena.h"
#include "tools/measure/workload.h"
#include "tools/reference/attention.h"

namespace attnc::tools {

inline constexpr int64_t kRowsChecked = 24;

inline attnc_dtype api_type(dsl::DType type) { return ATTNC_F32 + static_cast<int>(type); }

/// Throws std::runtime_error if the distance is above the tolerance of the type.
void require_close(const reference::Distance& distance, attnc_dtype type, const Shape& shape);

double visible_pairs(const Shape& s, const dsl::Spec& spec, const void* params);

/// Owns tensors, aligned as a framework's would be.
class Tensors {
 public:
  attnc_tensor normal(attnc_dtype type, const std::vector<int64_t>& shape, double mean = 0,
                      double deviation = 1);
  std::mt19937& random() { return random_; }

 private:
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): repeatable on purpose
  std::deque<runtime::Buffer> buffers_;
};

std::unique_ptr<Workload> make_attention_workload(const Shape& shape, const ParamValues& params);
std::unique_ptr<Workload> make_backward_workload(const Shape& shape, const ParamValues& params);
std::unique_ptr<Workload> make_layer_workload(const Shape& shape, const ParamValues& params);

}  // namespace attnc::tools
