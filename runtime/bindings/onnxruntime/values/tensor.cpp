#include "runtime/bindings/onnxruntime/values/tensor.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>

namespace attnc::ort {
namespace {

/// Calls `visit` with a null pointer to an element of the type.
template <class Visit>
auto with_element(Type type, Visit visit) {
  switch (type) {
    case kF32: return visit(static_cast<float*>(nullptr));
    case kF16: return visit(static_cast<Ort::Float16_t*>(nullptr));
    case kBf16: return visit(static_cast<Ort::BFloat16_t*>(nullptr));
    case kBool: return visit(static_cast<uint8_t*>(nullptr));
    case kI32: return visit(static_cast<int32_t*>(nullptr));
    case kI64: return visit(static_cast<int64_t*>(nullptr));
    default: refuse("a tensor has ONNX's type {}, which attnc lacks", static_cast<int>(type));
  }
}

/// The 16-bit reals are classes, which convert only to and from float.
template <class To, class From>
To converted(From value) {
  if constexpr (std::is_class_v<To> || std::is_class_v<From>) {
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

Tensor dense_over(Storage storage, Type type, Shape shape) {
  storage.size = size_of(shape);
  return {std::make_shared<Storage>(std::move(storage)), type, Layout(std::move(shape))};
}

void copy_rows(const Tensor& from, const Tensor& to) {
  const Rows source(from);
  const Rows target(to);
  const int64_t width = source.width();
  const int64_t bytes = bytes_in(from.type);
  const bool converts = from.type != to.type || from.factor != 1;
  in_parallel(source.count(), width, [&](int64_t begin, int64_t end) {
    std::vector<float> floats(converts ? width : 0);
    for (int64_t r = begin; r < end; ++r) {
      std::byte* const in = source[r];
      std::byte* const out = target[r];
      if (converts) {
        source.load(r, floats.data());
        target.store(r, floats.data());
      } else if (source.are_dense() && target.are_dense()) {
        std::memcpy(out, in, width * bytes);
      } else {
        with_element(from.type, [&]<class Element>(Element*) {
          for (int64_t x = 0; x < width; ++x)
            std::memcpy(target.at(out, x), source.at(in, x), sizeof(Element));
        });
      }
    }
  });
}

}  // namespace

int64_t bytes_in(Type type) {
  return with_element(type, []<class Element>(Element*) { return int64_t{sizeof(Element)}; });
}

attnc_dtype dtype_of(Type type) {
  switch (type) {
    case kF32: return ATTNC_F32;
    case kF16: return ATTNC_F16;
    case kBf16: return ATTNC_BF16;
    case kBool: return ATTNC_BOOL;
    default: return ATTNC_NONE;
  }
}

Tensor Tensor::allocated(Type type, Shape shape) {
  const std::shared_ptr<void> memory = allocate(size_of(shape) * bytes_in(type));
  return dense_over({.data = memory.get(), .owner = memory}, type, std::move(shape));
}

Tensor Tensor::at(const void* data, Type type, Shape shape) {
  return dense_over({.data = const_cast<void*>(data)}, type, std::move(shape));
}

Tensor Tensor::pending(std::shared_ptr<const Source> source, Type type, Shape shape) {
  return dense_over({.source = std::move(source)}, type, std::move(shape));
}

Tensor Tensor::of(Ort::ConstValue value) {
  const Ort::TensorTypeAndShapeInfo info = value.GetTensorTypeAndShapeInfo();
  const std::vector<int64_t> shape = info.GetShape();
  return at(value.GetTensorRawData(), info.GetElementType(), {shape.begin(), shape.end()});
}

std::byte* Tensor::data() const {
  if (size() == 0) return nullptr;
  if (storage->source) {
    storage->owner = allocate(storage->size * bytes_in(type));
    storage->source->write(storage->owner.get());
    storage->data = storage->owner.get();
    storage->source = nullptr;
  }
  require(storage->data != nullptr, "a tensor's elements are not known");
  return static_cast<std::byte*>(storage->data) + (layout.offset() * bytes_in(type));
}

bool Tensor::is_whole() const {
  return factor == 1 && size() == storage->size && layout.is_dense();
}

Tensor Tensor::swapped(int64_t a, int64_t b) const {
  Shape order(rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[checked_axis(a, rank())], order[checked_axis(b, rank())]);
  return transposed(order);
}

Tensor Tensor::reshaped(const Shape& shape) const {
  if (shape == this->shape()) return *this;
  std::optional<Layout> view = layout.reshaped(shape);
  return view ? with(std::move(*view)) : copied().with(Layout(shape));
}

Tensor Tensor::sliced(int64_t axis, int64_t begin, int64_t count, int64_t step) const {
  std::optional<Layout> view = layout.sliced(checked_axis(axis, rank()), begin, count, step);
  return view ? with(std::move(*view)) : copied().sliced(axis, begin, count, step);
}

Tensor Tensor::with_dense_rows() const {
  return layout.strides() && layout.is_dense(rank() - 1) ? *this : copied();
}

Tensor Tensor::copied() const {
  const Tensor result = allocated(type, shape());
  copy({storage, type, layout}, result);
  return result.scaled(factor);
}

Tensor Tensor::as_floats() const {
  if (type == kF32 && factor == 1 && layout.is_dense()) return *this;
  Tensor result = allocated(kF32, shape());
  copy(*this, result);
  return result;
}

attnc_tensor Tensor::view() const {
  const std::optional<Shape> strides = layout.strides();
  if (!strides || rank() != 4) refuse("a tensor of shape {} has no view for attnc", shape());
  const Shape& n = shape();
  const Shape& s = *strides;
  return {data(), dtype_of(type), {n[0], n[1], n[2], n[3]}, {s[0], s[1], s[2], 1}};
}

Rows::Rows(const Tensor& tensor)
    : first_(tensor.data()),
      type_(tensor.type),
      factor_(tensor.factor),
      bytes_(bytes_in(type_)),
      width_(tensor.rank() == 0 ? 1 : tensor.extent(-1)),
      count_(width_ == 0 ? 0 : tensor.size() / width_) {
  const int64_t last = std::max<int64_t>(tensor.rank() - 1, 0);
  rows_ = tensor.layout.runs(0, last);
  columns_ = tensor.layout.runs(last, tensor.rank());
  dense_ = tensor.layout.is_dense(last);
}

void Rows::load(int64_t row, float* to) const {
  with_element(type_, [&]<class Element>(Element*) {
    const auto* const from = reinterpret_cast<const Element*>((*this)[row]);
    const float factor = factor_;
    if (dense_) {
      for (int64_t x = 0; x < width_; ++x) to[x] = converted<float>(from[x]) * factor;
    } else {
      for (int64_t x = 0; x < width_; ++x)
        to[x] = converted<float>(from[offset_in(columns_, x)]) * factor;
    }
  });
}

void Rows::store(int64_t row, const float* from) const {
  with_element(type_, [&]<class Element>(Element*) {
    auto* const to = reinterpret_cast<Element*>((*this)[row]);
    if (dense_) {
      std::transform(from, from + width_, to, converted<Element, float>);
    } else {
      for (int64_t x = 0; x < width_; ++x) to[offset_in(columns_, x)] = converted<Element>(from[x]);
    }
  });
}

void copy(const Tensor& from, const Tensor& to) {
  require(from.shape() == to.shape(), "a tensor of shape {} stands where one of {} belongs",
          from.shape(), to.shape());
  if (from.size() == 0) return;
  // A cache is copied a whole head at a time.
  const int64_t heads = from.rank() - 2;
  if (heads > 0 && from.layout.is_dense(heads) && to.layout.is_dense(heads)) {
    Shape shape(from.shape().begin(), from.shape().end() - 1);
    shape.back() *= from.extent(-1);
    copy_rows(from.reshaped(shape), to.reshaped(shape));
  } else {
    copy_rows(from, to);
  }
}

List<Number> numbers_in(const Tensor& tensor) {
  List<Number> numbers(tensor.size());
  const List<Run> runs = tensor.layout.runs();
  with_element(tensor.type, [&]<class Element>(Element*) {
    const auto* const elements = reinterpret_cast<const Element*>(tensor.data());
    for (int64_t i = 0; i < std::ssize(numbers); ++i)
      numbers[i] = converted<Number>(elements[offset_in(runs, i)]) * tensor.factor;
  });
  return numbers;
}

Shape integers_in(const Tensor& tensor) {
  const List<Number> numbers = numbers_in(tensor);
  return {numbers.begin(), numbers.end()};
}

Tensor tensor_of(const List<Number>& numbers, Type type, Shape shape) {
  Tensor result = Tensor::allocated(type, std::move(shape));
  with_element(type, [&]<class Element>(Element*) {
    std::ranges::transform(numbers, reinterpret_cast<Element*>(result.data()),
                           converted<Element, Number>);
  });
  return result;
}

}  // namespace attnc::ort
