// A view of memory that may not have been computed yet.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/bindings/onnxruntime/values/host.h"
#include "runtime/bindings/onnxruntime/values/layout.h"

namespace attnc::ort {

using Type = ONNXTensorElementDataType;
constexpr Type kF32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
constexpr Type kF16 = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
constexpr Type kBf16 = ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16;
constexpr Type kBool = ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL;
constexpr Type kI32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
constexpr Type kI64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;

inline bool is_real(Type type) { return type == kF32 || type == kF16 || type == kBf16; }
/// Whether a Tensor can have this type.
inline bool is_known(Type type) {
  return is_real(type) || type == kBool || type == kI32 || type == kI64;
}
int64_t bytes_in(Type type);
attnc_dtype dtype_of(Type type);

/// A computation that is put off, so that a later node can still change how it is done.
class Source {
 public:
  virtual ~Source() = default;
  virtual void write(void* to) const = 0;
};

struct Storage {
  int64_t size = 0;
  void* data = nullptr;
  std::shared_ptr<void> owner;
  std::shared_ptr<const Source> source;      ///< It makes the data when that is first read.
  std::shared_ptr<const Projection> packed;  ///< A constant matrix may have only this form.
};

struct Tensor {
  /// These are all dense.
  static Tensor allocated(Type type, Shape shape);
  static Tensor at(const void* data, Type type, Shape shape);
  static Tensor pending(std::shared_ptr<const Source> source, Type type, Shape shape);
  static Tensor of(Ort::ConstValue value);

  const Shape& shape() const { return layout.shape(); }
  int64_t rank() const { return layout.rank(); }
  int64_t size() const { return layout.size(); }
  int64_t extent(int64_t axis) const { return shape()[checked_axis(axis, rank())]; }

  /// The first element. This computes the storage, if that is pending.
  std::byte* data() const;
  /// Whether this is all of its storage, in order and unscaled.
  bool is_whole() const;
  /// What the storage is still waiting for, if it is of that kind.
  template <class Kind>
  const Kind* source() const {
    return dynamic_cast<const Kind*>(storage->source.get());
  }

  Tensor with(Layout other) const { return {storage, type, std::move(other), factor}; }
  Tensor scaled(float by) const { return {storage, type, layout, factor * by}; }
  Tensor transposed(const Shape& order) const { return with(layout.transposed(order)); }
  Tensor swapped(int64_t a, int64_t b) const;
  Tensor expanded(const Shape& shape) const { return with(layout.expanded(shape)); }
  /// These copy only where no view can be the result. A copy keeps its factor apart.
  Tensor reshaped(const Shape& shape) const;
  Tensor sliced(int64_t axis, int64_t begin, int64_t count, int64_t step = 1) const;
  Tensor with_dense_rows() const;
  Tensor copied() const;
  /// Dense f32, with the factor applied.
  Tensor as_floats() const;

  /// Of rank 4, with dense rows. The factor is left out.
  attnc_tensor view() const;

  std::shared_ptr<Storage> storage;
  Type type = kF32;
  Layout layout;
  float factor = 1;  ///< Each element is the stored one times this.
};

/// The rows of a tensor, which lie along its last axis. Any thread may use them.
class Rows {
 public:
  explicit Rows(const Tensor& tensor);

  int64_t count() const { return count_; }
  int64_t width() const { return width_; }
  bool are_dense() const { return dense_; }
  std::byte* operator[](int64_t row) const { return first_ + (offset_in(rows_, row) * bytes_); }
  std::byte* at(std::byte* row, int64_t column) const {
    return row + (offset_in(columns_, column) * bytes_);
  }

  void load(int64_t row, float* to) const;
  void store(int64_t row, const float* from) const;

 private:
  std::byte* first_;
  Type type_;
  float factor_;
  int64_t bytes_, width_, count_;
  List<Run> rows_, columns_;
  bool dense_;
};

/// The two have one shape, but may differ in their types and layouts.
void copy(const Tensor& from, const Tensor& to);

/// It holds any int64 or float exactly.
using Number = long double;

/// These are for small tensors, such as shapes and scales.
List<Number> numbers_in(const Tensor& tensor);
Shape integers_in(const Tensor& tensor);
Tensor tensor_of(const List<Number>& numbers, Type type, Shape shape);

}  // namespace attnc::ort
