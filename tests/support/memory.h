// Tensors that end at an unreadable page, and whose gaps hold NaN.
#pragma once

#include <attnc/attnc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <vector>

namespace attnc::test {

using Shape = std::array<int64_t, 4>;

enum class Layout : uint8_t { bhsd, bshd, padded, reversed };

class Memory {
 public:
  explicit Memory(uint32_t seed = 1) : random_(seed) {}

  /// All bytes are 0xFF, which is NaN in every floating type.
  void* bytes(size_t size);
  /// Runs of `size` bytes, `stride` apart. The pages between them are never touched.
  void* scattered(int64_t runs, size_t size, size_t stride);
  attnc_tensor poisoned(attnc_dtype type, Shape shape, Layout layout = Layout::bhsd);
  /// Blocks have a deviation of about 1, whatever is asked.
  attnc_tensor normal(attnc_dtype type, Shape shape, Layout layout = Layout::bhsd,
                      double deviation = 1);

  template <class T>
  T* copy(const std::vector<T>& values) {
    T* const start = static_cast<T*>(bytes(values.size() * sizeof(T)));
    std::ranges::copy(values, start);
    return start;
  }

  /// Makes all that has been allocated so far read-only.
  void freeze() const;

  /// How many bytes of the allocation of `t`, outside its elements, are no longer 0xFF.
  int64_t stray_writes(const attnc_tensor& t) const;

  std::mt19937& random() { return random_; }
  int64_t pick(int64_t low, int64_t high) {
    return std::uniform_int_distribution<int64_t>(low, high)(random_);
  }
  bool chance(double probability) { return std::bernoulli_distribution(probability)(random_); }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[pick(0, std::ssize(choices) - 1)];
  }

 private:
  struct Block {
    std::shared_ptr<void> mapping;
    std::vector<std::shared_ptr<void>> shared;
    char* data;
    size_t size;
  };

  std::mt19937 random_;
  std::vector<Block> blocks_;
};

/// Calls `visit(b, h, i, d)` for every index of a shape.
template <class Visit>
void for_each_index(const int64_t* shape, Visit visit) {
  for (int64_t b = 0; b < shape[0]; ++b) {
    for (int64_t h = 0; h < shape[1]; ++h) {
      for (int64_t i = 0; i < shape[2]; ++i) {
        for (int64_t d = 0; d < shape[3]; ++d) visit(b, h, i, d);
      }
    }
  }
}

/// Sets each element to `value(b, h, i, d)`.
void fill(const attnc_tensor& t,
          const std::function<double(int64_t, int64_t, int64_t, int64_t)>& value);
void fill(const attnc_tensor& t, double value);

std::vector<double> values_of(const attnc_tensor& t);

/// Indices [begin, begin + count) of an axis.
attnc_tensor slice(attnc_tensor t, int axis, int64_t begin, int64_t count);

}  // namespace attnc::test
