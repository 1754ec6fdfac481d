#include "runtime/bindings/python/native/quick_call.h"

#include <array>
#include <span>
#include <vector>

#include "runtime/bindings/python/native/call.h"

namespace attnc::python {
namespace {

/// DLPack's DLPackExchangeAPI, of major version 1. It describes a tensor without allocating.
struct ExchangeApi {
  uint32_t major, minor;
  std::array<void*, 4> unused;
  int (*describe)(void* object, nb::dlpack::dltensor* out);
};

/// Null if the type has none. The table lives as long as the process.
const ExchangeApi* exchange_api_of(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* const api = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return api->major == 1 && api->describe ? api : nullptr;
}

/// Views arrays of one Python type, if they are floats with 4 dimensions on the CPU.
class PlainViews {
 public:
  explicit PlainViews(nb::handle type) {
    static const ExchangeApi* found = nullptr;
    static const void* found_for = nullptr;
    if (std::exchange(found_for, type.ptr()) != type.ptr()) found = exchange_api_of(type);
    api_ = found;
  }

  bool view(nb::handle object, attnc_tensor& view) {
    nb::dlpack::dltensor t;
    if (api_) {
      if (api_->describe(object.ptr(), &t) != 0) throw nb::python_error();
    } else {
      Array& array = held_.at(count_++);
      if (!nb::try_cast(object, array, false)) return false;
      t = {.data = const_cast<void*>(array.data()),
           .device = {array.device_type(), 0},
           .ndim = static_cast<int32_t>(array.ndim()),
           .dtype = array.dtype(),
           .shape = const_cast<int64_t*>(array.shape_ptr()),
           .strides = const_cast<int64_t*>(array.stride_ptr())};
    }
    view.dtype = float_type(t.dtype);
    if (view.dtype == ATTNC_NONE || t.device.device_type != nb::device::cpu::value || t.ndim != 4 ||
        !t.strides)
      return false;
    view.data = static_cast<char*>(t.data) + t.byte_offset;
    std::copy_n(t.shape, 4, view.shape);
    std::copy_n(t.strides, 4, view.strides);
    return true;
  }

  const ExchangeApi* api() const { return api_; }

 private:
  static attnc_dtype float_type(nb::dlpack::dtype type) {
    using Code = nb::dlpack::dtype_code;
    const auto code = static_cast<Code>(type.code);
    if (code == Code::Float && type.bits == 32) return ATTNC_F32;
    if (type.bits != 16) return ATTNC_NONE;
    if (code == Code::Float) return ATTNC_F16;
    return code == Code::Bfloat ? ATTNC_BF16 : ATTNC_NONE;
  }

  const ExchangeApi* api_;
  std::array<Array, 4> held_;
  size_t count_ = 0;
};

/// Takes a spec's params, if they are Python's own numbers or dense tensors of the usual types.
class PlainParams {
 public:
  PlainParams(const Library& library, const ExchangeApi* api) : block_(*library.table), api_(api) {}

  bool set(nb::handle name, nb::handle value) {
    const abi::Param* const param = block_.find(nb::cast<std::string_view>(name));
    if (!param) return false;
    if (!PyLong_Check(value.ptr()) && !PyFloat_Check(value.ptr())) return set_tensor(*param, value);
    if (param->rank > 0) return false;
    if (param->kind == abi::Param::kReal) return set_number<float>(*param, value);
    return param->kind == abi::Param::kInteger && set_number<int32_t>(*param, value);
  }

  void attach(AttentionArgs& args) const { block_.attach(args); }

 private:
  template <class T>
  bool set_number(const abi::Param& param, nb::handle value) {
    T number = 0;
    if (!nb::try_cast(value, number, std::is_same_v<T, float>)) return false;
    block_.set(param, number);
    return true;
  }

  bool set_tensor(const abi::Param& param, nb::handle value) {
    nb::dlpack::dltensor t;
    if (!api_) return false;
    if (api_->describe(value.ptr(), &t) != 0) throw nb::python_error();
    if (t.device.device_type != nb::device::cpu::value || t.ndim != param.rank || !t.data)
      return false;
    abi::Param::Array array = {static_cast<char*>(t.data) + t.byte_offset};
    int64_t count = 1;
    for (int axis = t.ndim; axis-- > 0; count *= t.shape[axis]) {
      if (!t.strides || t.strides[axis] != count || t.shape[axis] > runtime::kMaxExtent)
        return false;
      array.shape.at(axis) = runtime::i32(t.shape[axis]);
    }
    if (param.kind == abi::Param::kInteger && t.dtype == nb::dtype<int64_t>()) {
      array.data = narrowed({static_cast<const int64_t*>(array.data), static_cast<size_t>(count)});
    } else if (param.kind == abi::Param::kBoolean ||
               t.dtype !=
                   (param.kind == abi::Param::kReal ? nb::dtype<float>() : nb::dtype<int32_t>())) {
      return false;
    }
    if (!array.data) return false;
    if (param.rank > 0) {
      block_.set(param, array);
    } else {
      block_.set(param, *static_cast<const std::array<std::byte, 4>*>(array.data));
    }
    return true;
  }

  /// Returns null if a value does not fit.
  const int32_t* narrowed(std::span<const int64_t> values) {
    std::vector<int32_t>& copy = copies_.emplace_back(values.begin(), values.end());
    uint64_t high = 0;
    for (const int64_t value : values) high |= static_cast<uint64_t>(value) + 0x80000000;
    return high >> 32 == 0 ? copy.data() : nullptr;
  }

  runtime::ParamBlock block_;
  const ExchangeApi* api_;
  std::vector<std::vector<int32_t>> copies_;
};

}  // namespace

bool try_attend(const Library& library, nb::handle q, nb::handle k, nb::handle v, nb::handle out,
                bool causal, std::optional<double> scale, const nb::dict& params, int64_t threads,
                bool in_torch) {
  PlainViews views(q.type());
  AttentionArgs args;
  if (!views.view(q, args.q) || !views.view(k, args.k) || !views.view(v, args.v) ||
      !views.view(out, args.out) || may_overwrite_input(args)) {
    return false;
  }
  PlainParams values(library, views.api());
  for (const auto [name, value] : params) {
    if (!values.set(name, value)) return false;
  }
  if (!params.empty()) values.attach(args);
  args.causal = causal ? 1 : 0;
  args.has_scale = scale ? 1 : 0;
  args.scale = static_cast<float>(scale.value_or(0));
  const Options options = options_for(library, threads, in_torch);
  const nb::gil_scoped_release unlocked;
  const attnc_status status = attnc_attention(&args, &options);
  if (status == ATTNC_INTERRUPTED) throw Error(status);
  return status == ATTNC_OK;
}

}  // namespace attnc::python
