// Reads a call's arguments as the user gave them.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "runtime/bindings/python/native/library.h"
#include "runtime/call/param_block.h"

namespace attnc::python {

/// Native code reads what is ordinary, such as a Python float or a tensor of the right type. It
/// hands anything else to a function of the package, which converts it or says what is wrong.
///
/// What a reader returns stays valid while the reader and the arguments live.
class Reader {
 public:
  using Extents = std::span<const int64_t>;
  static constexpr int64_t kAny = -1;

  template <class T>
  struct List {
    const T* data;
    std::array<int64_t, 4> shape;
  };

  /// The arrays must be beside the CUDA tensor `gpu`, or if that is None, on the CPU. That GPU is
  /// the current one while the reader lives. `are_inert` says that the caller has asked that of
  /// each tensor.
  explicit Reader(nb::handle gpu = nb::none(), bool are_inert = false);
  ~Reader();
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  static nb::handle gpu_of(nb::handle x) { return Torch::is_cuda(x) ? x : Py_None; }
  nb::handle gpu() const { return gpu_; }
  const std::optional<Stream>& stream() const { return stream_; }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  void* stream_handle() const { return reinterpret_cast<void*>(stream_ ? stream_->second : 0); }
  /// For a call whose first array is `x`. CUDA has neither threads nor a choice of arithmetic.
  Options options(const Library& library, nb::handle x, int64_t threads,
                  const char* arithmetic = nullptr) const {
    return stream_ ? options_for(library, *stream_)
                   : options_beside(library, x, threads, arithmetic);
  }

  static bool flag(nb::handle x, const char* name);
  static double real(nb::handle x, const char* name);
  static int64_t integer(nb::handle x, const char* name, int64_t low = INT32_MIN,
                         int64_t high = INT32_MAX);

  /// Describes an array of 1 to 4 dimensions that can be read where it lies on the CPU.
  std::optional<Described> ordinary(nb::handle x);
  /// [batch, heads, length, dim], of f32, f16 or bf16
  attnc_tensor floats(nb::handle x, const char* name);
  /// Dense [batch, length, width] of those types. The batch may be missing.
  attnc_tensor tokens(nb::handle x, const char* name);
  /// An f32 for each row: [batch, heads, length]
  attnc_tensor column(nb::handle x, const char* name);
  /// Keys or values. `type` is the option cache_dtype.
  attnc_tensor cache(nb::handle x, const char* name, nb::handle type);
  attnc_tensor mask(nb::handle x, const char* name);
  /// Views an array that the package has made or checked.
  attnc_tensor result(nb::handle x);
  /// Views the caller's array for a result, unless the runtime cannot write to it as it lies.
  std::optional<attnc_tensor> in_place(nb::handle out);
  /// Returns the package's Statistics for `rows`, [batch, heads, length], and points `args` at it.
  nb::object new_statistics(nb::handle like, Extents rows, nb::handle keys, StatisticsArgs& args);

  /// A dense int32_t or float copy, so that no other thread changes an index once it is checked.
  /// A spec's param may hold booleans, and is not copied without need.
  template <class T>
  List<T> list(nb::handle x, const char* name, Extents shape, bool is_param = false);

  template <class Args>
  void attach_params(const Library& library, const nb::dict& values, Args& args) {
    if (!values.empty()) read_params(library, values).attach(args);
  }

  /// Calls `run(workspace, size)`. On the CPU it does so without the GIL.
  void with_workspace(size_t size, const std::function<void(void*, size_t)>& run);

 private:
  attnc_tensor held(nb::handle x);
  template <class Fits, class Mend>
  attnc_tensor array(nb::handle x, Fits fits, Mend mend);
  template <class T>
  std::optional<List<T>> ordinary_list(nb::handle x, size_t rank, bool is_param);
  const runtime::ParamBlock& read_params(const Library& library, const nb::dict& values);
  void* device_memory(size_t size);

  nb::handle gpu_;
  bool are_inert_;
  nb::object device_guard_;
  std::optional<Stream> stream_;
  Views views_;
  std::tuple<std::vector<std::vector<int32_t>>, std::vector<std::vector<float>>> copies_;
  std::optional<runtime::ParamBlock> params_;
};

}  // namespace attnc::python
