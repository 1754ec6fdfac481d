#include "runtime/bindings/python/native/reader.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/base/arena.h"
#include "runtime/base/tensor.h"
#include "runtime/bindings/python/native/package.h"

namespace attnc::python {
namespace {

bool has_dense_rows(const Described& t) { return t.strides[t.ndim - 1] == 1; }

bool is_dense(const Described& t) {
  int64_t count = 1;
  for (int axis = t.ndim; axis-- > 0; count *= t.shape[axis]) {
    if (t.shape[axis] > 1 && t.strides[axis] != count) return false;
  }
  return true;
}

bool is_list(nb::handle x) { return PyList_CheckExact(x.ptr()) || PyTuple_CheckExact(x.ptr()); }

/// Appends Python's own numbers from nested lists, and finds their shape. It fails if a number does
/// not fit, or if the lists are uneven or have empty ones among them.
template <class T>
bool append_numbers(nb::handle x, std::span<int64_t> shape, std::vector<T>& numbers) {
  if (shape.empty()) {
    const bool is_real = std::is_floating_point_v<T> && PyFloat_CheckExact(x.ptr());
    return (is_real || PyLong_CheckExact(x.ptr())) && nb::try_cast(x, numbers.emplace_back());
  }
  const int64_t length = is_list(x) ? PySequence_Size(x.ptr()) : 0;
  if (shape[0] == Reader::kAny) shape[0] = length;
  if (length == 0 || length != shape[0]) return false;
  for (int64_t i = 0; i < length; ++i) {
    if (!append_numbers(nb::object(x[i]), shape.subspan(1), numbers)) return false;
  }
  return true;
}

/// Likewise for a dense array, if its elements are of the type `From`.
template <class From, class T>
bool append_elements(const Described& t, std::vector<T>& numbers) {
  if (t.dtype != nb::dtype<From>()) return false;
  const std::span given(static_cast<const From*>(t.data),
                        std::reduce(t.shape, t.shape + t.ndim, int64_t{1}, std::multiplies()));
  numbers.assign(given.begin(), given.end());
  return std::is_floating_point_v<T> || std::ranges::equal(given, numbers);
}

}  // namespace

Reader::Reader(nb::handle gpu, bool are_inert) : gpu_(gpu), are_inert_(are_inert) {
  if (gpu.is_none()) return;
  const nb::object guard = package::current_stream(gpu);
  stream_ = nb::cast<Stream>(guard.attr("__enter__")());
  device_guard_ = guard;
}

Reader::~Reader() {
  if (!device_guard_.is_valid()) return;
  PyObject* const done =
      PyObject_CallMethod(device_guard_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None);
  if (!nb::steal(done).is_valid()) PyErr_WriteUnraisable(device_guard_.ptr());
}

bool Reader::flag(nb::handle x, const char* name) {
  return nb::cast<bool>(PyBool_Check(x.ptr()) ? nb::borrow(x) : package::flag(x, name));
}

double Reader::real(nb::handle x, const char* name) {
  double number = 0;
  const bool is_own = PyFloat_CheckExact(x.ptr()) || PyLong_CheckExact(x.ptr());
  if (is_own && nb::try_cast(x, number)) return number;
  return nb::cast<double>(package::real(x, name));
}

int64_t Reader::integer(nb::handle x, const char* name, int64_t low, int64_t high) {
  int64_t number = 0;
  if (PyLong_CheckExact(x.ptr()) && nb::try_cast(x, number) && number >= low && number <= high)
    return number;
  return nb::cast<int64_t>(package::integer(x, name, low, high));
}

std::optional<Described> Reader::ordinary(nb::handle x) {
  if (!gpu_.is_none()) return std::nullopt;
  std::optional<Described> t;
  if (x.type().is(package::numpy_array.get())) {
    t = views_.try_hold(x);
  } else if (const Torch* const torch = Torch::of(x); torch && (are_inert_ || torch->is_inert(x))) {
    t = torch->describe(x);
    try {
      if (!t) t = views_.try_hold(torch->to_dlpack(x));
    } catch (const nb::python_error&) {
      return std::nullopt;
    }
  }
  if (!t || !t->data || t->ndim < 1 || t->ndim > 4) return std::nullopt;
  const bool is_aligned = (reinterpret_cast<uintptr_t>(t->data) & (t->dtype.bits / 8 - 1)) == 0;
  return is_aligned && t->device.device_type == nb::device::cpu::value ? t : std::nullopt;
}

attnc_tensor Reader::held(nb::handle x) { return views_.tensor(package::exported(x)); }

template <class Fits, class Mend>
attnc_tensor Reader::array(nb::handle x, Fits fits, Mend mend) {
  if (const auto t = ordinary(x); t && fits(*t)) return tensor_of(*t);
  return held(mend());
}

attnc_tensor Reader::floats(nb::handle x, const char* name) {
  return array(
      x, [](const Described& t) { return t.ndim == 4 && holds_floats(t) && has_dense_rows(t); },
      [&] { return package::checked_heads(x, name, gpu_); });
}

attnc_tensor Reader::tokens(nb::handle x, const char* name) {
  return array(
      x,
      [](const Described& t) {
        return (t.ndim == 2 || t.ndim == 3) && holds_floats(t) && is_dense(t);
      },
      [&] { return package::checked_tokens(x, name, gpu_); });
}

attnc_tensor Reader::column(nb::handle x, const char* name) {
  return as_column(array(
      x, [](const Described& t) { return t.ndim == 3 && t.dtype == nb::dtype<float>(); },
      [&] { return package::checked_column(x, name, gpu_); }));
}

attnc_tensor Reader::cache(nb::handle x, const char* name, nb::handle type) {
  const auto stored = type.is_none() ? ATTNC_NONE : nb::cast<attnc_dtype>(package::code_of(type));
  const auto fits = [&](const Described& t) {
    if (t.ndim != 4 || !has_dense_rows(t)) return false;
    if (runtime::is_blocked(stored))
      return t.dtype == nb::dtype<uint8_t>() && t.shape[3] % block_bytes(stored) == 0;
    return (holds_floats(t) || t.dtype == nb::dtype<int8_t>()) &&
           (stored == ATTNC_NONE || stored == dtype_of(t.dtype));
  };
  const attnc_tensor t =
      array(x, fits, [&] { return package::checked_cache(x, name, type, gpu_); });
  return runtime::is_blocked(stored) ? as_blocks(t, stored) : t;
}

attnc_tensor Reader::mask(nb::handle x, const char* name) {
  return array(
      x,
      [](const Described& t) {
        return is_mask(t) && (has_dense_rows(t) || t.strides[t.ndim - 1] == 0);
      },
      [&] { return package::narrowed_mask(x, name, gpu_); });
}

attnc_tensor Reader::result(nb::handle x) {
  const Torch* const torch = Torch::of(x);
  if (const auto t = torch ? torch->describe(x) : std::nullopt; t) return tensor_of(*t);
  return held(x);
}

std::optional<attnc_tensor> Reader::in_place(nb::handle out) {
  if (const auto t = ordinary(out); t && has_dense_rows(*t)) return tensor_of(*t);
  if (nb::cast<bool>(package::is_writable(out, gpu_))) return result(out);
  return std::nullopt;
}

template <class T>
std::optional<Reader::List<T>> Reader::ordinary_list(nb::handle x, size_t rank, bool is_param) {
  using Wide = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;
  List<T> list{};
  std::vector<T> numbers;
  if (is_list(x)) {
    list.shape.fill(kAny);
    if (!gpu_.is_none() || !append_numbers(x, std::span(list.shape).first(rank), numbers))
      return std::nullopt;
  } else {
    const auto t = ordinary(x);
    if (!t || std::cmp_not_equal(t->ndim, rank) || !is_dense(*t)) return std::nullopt;
    std::copy_n(t->shape, rank, list.shape.begin());
    if (is_param && t->dtype == nb::dtype<T>()) return {{static_cast<T*>(t->data), list.shape}};
    if (!append_elements<T>(*t, numbers) && !append_elements<Wide>(*t, numbers))
      return std::nullopt;
  }
  if (numbers.empty()) return std::nullopt;  // The C API would take its address for no list.
  list.data = numbers.data();
  std::get<std::vector<std::vector<T>>>(copies_).push_back(std::move(numbers));
  return list;
}

template <class T>
Reader::List<T> Reader::list(nb::handle x, const char* name, Extents shape, bool is_param) {
  const auto agree = [](int64_t wanted, int64_t n) { return wanted == kAny || wanted == n; };
  const auto found = ordinary_list<T>(x, shape.size(), is_param);
  if (found && std::equal(shape.begin(), shape.end(), found->shape.begin(), agree)) return *found;

  nb::list wanted;
  for (const int64_t n : shape) wanted.append(n == kAny ? nb::object(nb::none()) : nb::cast(n));
  const char* const type = std::is_floating_point_v<T> ? "float32" : "int32";
  const attnc_tensor t = held(package::list_field(x, name, type, wanted, gpu_, is_param));
  // An empty CUDA tensor has a null address.
  List<T> list = {static_cast<const T*>(t.data ? t.data : device_memory(sizeof(T)))};
  std::ranges::copy(std::span(t.shape).last(shape.size()), list.shape.begin());
  return list;
}
template Reader::List<int32_t> Reader::list(nb::handle, const char*, Extents, bool);
template Reader::List<float> Reader::list(nb::handle, const char*, Extents, bool);

const runtime::ParamBlock& Reader::read_params(const Library& library, const nb::dict& values) {
  runtime::ParamBlock& block = params_.emplace(*library.table);
  for (const auto [key, value] : values) {
    const auto* const name = nb::cast<const char*>(key);
    const abi::Param* const param = block.find(name);
    if (!param) throw nb::key_error(name);
    const bool is_real = param->kind == abi::Param::kReal;
    const auto set_array = [&](const auto& list) {
      abi::Param::Array array = {list.data};
      std::ranges::transform(list.shape, array.shape.begin(), [](int64_t n) {
        return runtime::i32(std::min<int64_t>(n, INT32_MAX));
      });
      block.set(*param, array);
    };
    if (param->rank > 0) {
      constexpr std::array kAnyShape = {kAny, kAny, kAny, kAny};
      const Extents shape = std::span(kAnyShape).first(param->rank);
      is_real ? set_array(list<float>(value, name, shape, true))
              : set_array(list<int32_t>(value, name, shape, true));
    } else if (is_real) {
      block.set(*param, static_cast<float>(real(value, name)));
    } else {
      block.set(*param, nb::cast<int32_t>(
                            package::counted(value, name, param->kind == abi::Param::kBoolean)));
    }
  }
  return block;
}

nb::object Reader::new_statistics(nb::handle like, Extents rows, nb::handle keys,
                                  StatisticsArgs& args) {
  std::optional<int64_t> count;
  if (!keys.is_none()) {
    const auto listed = list<int32_t>(keys, "keys", std::array{rows[0], rows[2], kAny});
    args.keys = listed.data;
    count = listed.shape[2];
  }
  nb::object made =
      package::zero_statistics(like, nb::make_tuple(rows[0], rows[1], rows[2]), count);
  args.entropy = as_column(result(made.attr("entropy")));
  args.distance = as_column(result(made.attr("distance")));
  if (count) args.key_weights = result(made.attr("key_weights"));
  return made;
}

/// The memory comes from PyTorch's own pool.
void* Reader::device_memory(size_t size) { return held(package::empty_bytes(gpu_, size)).data; }

// Each thread keeps its workspace unless it is very large, since a fresh one would be faulted in
// page by page each time.
void Reader::with_workspace(size_t size, const std::function<void(void*, size_t)>& run) {
  if (stream_) {
    run(device_memory(size), size);
    return;
  }
  constexpr size_t kMostToKeep = size_t{256} << 20;
  struct Workspace {
    runtime::Buffer memory;
    size_t size = 0;
  };
  thread_local Workspace kept;
  const nb::gil_scoped_release unlocked;
  if (size > kMostToKeep) {
    run(runtime::allocate(size).get(), size);
    return;
  }
  // It is taken out while in use, because a signal handler may make a call of its own.
  Workspace taken = std::exchange(kept, {});
  if (taken.size < size) taken = {runtime::allocate(size), size};
  run(taken.memory.get(), size);
  kept = std::move(taken);
}

}  // namespace attnc::python
