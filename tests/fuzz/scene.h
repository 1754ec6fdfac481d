// The choices and the memory of one random call.
//
// Whatever a call describes is really there, unless the description itself must be refused. So any
// answer can be checked against the reference.
#pragma once

#include <attnc/attnc.hpp>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "tests/support/memory.h"
#include "tools/reference/attention.h"
#include "tools/reference/elements.h"

namespace attnc::test {

class Scene {
 public:
  explicit Scene(std::span<const uint8_t> bytes);

  /// When the bytes run out, every choice is the first.
  int64_t pick(int64_t low, int64_t high);
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[pick(0, std::ssize(choices) - 1)];
  }
  bool sometimes() { return pick(0, 3) == 3; }

  /// `sound`, or now and then one of the others, after which the call may be refused.
  template <class T>
  T or_fault(T sound, std::initializer_list<T> others) {
    return is_fault() ? pick(others) : sound;
  }
  int64_t or_extreme(int64_t sound) {
    return or_fault<int64_t>(sound, {sound + 1, -1, -2, INT64_MIN, INT64_MAX, int64_t{1} << 32});
  }

  /// As asked, or with a fault: another shape or type, or a description that cannot be right.
  attnc_tensor input(attnc_dtype type, Shape shape, double deviation = 1);
  attnc_tensor output(attnc_dtype type, Shape shape);
  float* dense_output(Shape shape) {
    return static_cast<float*>(written_.emplace_back(outputs.poisoned(ATTNC_F32, shape)).data);
  }
  /// Of `count` entries and more, each from `low` to `high` unless it is a fault.
  const int32_t* list(int64_t count, int64_t low, int64_t high);
  /// Cumulative lengths from 0 to `total`.
  const int32_t* starts(int64_t sequences, int64_t total);
  const float* reals(int64_t count, float size);
  template <class Struct>
  void vary_size(Struct& s) {
    s.struct_size = or_fault<size_t>(s.struct_size, {0, 8, s.struct_size - 4, SIZE_MAX});
  }
  Options options();

  /// Makes the call with its inputs read-only, and checks all but the values that it gives.
  bool answers(const std::function<attnc_status()>& call);
  static void require_close(reference::Distance distance, double tolerance, std::string_view what);

  Memory inputs, outputs;

 private:
  bool is_fault();
  attnc_tensor allocate(Memory& memory, attnc_dtype type, Shape shape, double deviation);
  attnc_tensor misdescribed(attnc_tensor t);

  std::span<const uint8_t> bytes_;
  bool allows_faults_;
  bool has_fault_ = false;
  std::vector<attnc_tensor> written_;
};

/// The bound for a result of this type, from a call with these options.
inline double tolerance(attnc_dtype type, const Options& options = {}) {
  return reference::tolerance(type, options.arithmetic ? options.arithmetic : "f32");
}

// Each returns whether its call was answered.
bool call_attention(Scene& scene);
bool call_backward(Scene& scene);
bool call_weights(Scene& scene);
bool call_statistics(Scene& scene);
bool call_merge(Scene& scene);
bool call_layer(Scene& scene);

}  // namespace attnc::test
