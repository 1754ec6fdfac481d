#include "tools/measure/workload.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <stdexcept>

#include "runtime/base/tensor.h"
#include "tools/measure/workload_parts.h"
#include "tools/reference/elements.h"
#include "tools/reference/evaluate.h"

namespace attnc::tools {

void require_close(const reference::Distance& distance, attnc_dtype type, const Shape& shape) {
  const double tolerance = reference::tolerance(type, name_of(shape.permitted()));
  if (distance.relative() <= tolerance) return;
  throw std::runtime_error(
      fmt::format("on {} the result is off by {:.2g}, above the tolerance of {}", shape.text(),
                  distance.relative(), tolerance));
}

attnc_tensor Tensors::normal(attnc_dtype type, const std::vector<int64_t>& shape, double mean,
                             double deviation) {
  // Drawing hundreds of megabytes would take longer than the benchmark, so the values repeat.
  constexpr int64_t kPeriod = 1'000'003;
  const int64_t unit = runtime::is_blocked(type) ? abi::kBlock : 1;
  const int64_t size = bytes_in(runtime::kernel_type(type), unit);
  const int64_t bytes =
      byte_count({shape[0], shape[1], shape[2], shape[3] / unit}, size).value_or(INT64_MAX / 2);
  char* const data =
      runtime::Arena(buffers_.emplace_back(runtime::allocate(bytes + runtime::kCacheLine)).get())
          .take<char>(bytes);
  const int64_t period = std::min(kPeriod / unit * size, bytes);
  if (runtime::is_blocked(type)) {
    reference::randomise_blocks(data, type, period / size * unit, random_);
  } else {
    std::normal_distribution<double> draw(mean, deviation);
    for (int64_t i = 0; i < period / size; ++i) reference::store(data, type, i, draw(random_));
  }
  for (int64_t at = period; at < bytes; at += period)
    std::memcpy(data + at, data, std::min(period, bytes - at));
  return attnc_bhsd(data, type, shape[0], shape[1], shape[2], shape[3]);
}

double visible_pairs(const Shape& s, const dsl::Spec& spec, const void* params) {
  // A mask is counted on a sample of rows, since interpreting it everywhere would take too long.
  const int64_t rows = s.batch * s.heads * s.q_length;
  const int64_t step = spec.mask.empty() ? 1 : (rows / 1000) | 1;
  double pairs = 0;
  for (int64_t row = step / 2; row < rows; row += step) {
    const int64_t p = s.kv_length - s.q_length + (row % s.q_length);
    const int64_t keys = s.causal ? std::max<int64_t>(p + 1, 0) : s.kv_length;
    if (spec.mask.empty()) pairs += static_cast<double>(keys);
    for (int64_t j = 0; !spec.mask.empty() && j < keys; ++j) {
      pairs += reference::evaluate(spec.mask, spec, params,
                                   {0, row / s.q_length / s.heads, row / s.q_length % s.heads, p, j,
                                    row % s.q_length, s.q_length, s.kv_length});
    }
  }
  const double share =
      s.chosen == 0 ? 1 : static_cast<double>(s.chosen) / static_cast<double>(s.kv_length);
  return pairs * static_cast<double>(step) * share;
}

abi::Arithmetic Trial::arithmetic() const {
  const auto* const named = std::ranges::find_if(abi::kArithmetics, [&](abi::Arithmetic a) {
    return kernel.find(fmt::format("arithmetic={}", name_of(a))) != std::string::npos;
  });
  return named == abi::kArithmetics.end() ? abi::Arithmetic::f32 : *named;
}

std::unique_ptr<Workload> Workload::make(const Shape& shape, const ParamValues& params) {
  if (shape.d_model != 0) return make_layer_workload(shape, params);
  if (shape.backward) return make_backward_workload(shape, params);
  return make_attention_workload(shape, params);
}

double time_calls(const std::function<void()>& run, double seconds) {
  const auto start = std::chrono::steady_clock::now();
  for (int calls = 1;; ++calls) {
    run();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    if (elapsed.count() >= seconds) return elapsed.count() / calls;
  }
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace attnc::tools
