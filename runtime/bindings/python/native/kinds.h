// The kinds of option. Each reads a Python value into the fields of a C struct, and has the name by
// which the package chooses its type in PyTorch's operator.
#pragma once

#include <array>
#include <concepts>

#include "runtime/bindings/python/native/package.h"
#include "runtime/bindings/python/native/reader.h"

namespace attnc::python::kinds {

inline constexpr int64_t kAny = Reader::kAny;

struct Given {
  Reader& reader;
  nb::handle value;
  const char* name;
};

struct Flag {
  static constexpr const char* kName = "flag";
  static void read(Given x, int32_t& field) { field = Reader::flag(x.value, x.name) ? 1 : 0; }
};

struct Negation : Flag {
  static void read(Given x, int32_t& field) { field = Reader::flag(x.value, x.name) ? 0 : 1; }
};

struct Real {
  static constexpr const char* kName = "real";
  template <class T>
  static void read(Given x, T& field, std::same_as<int32_t> auto&... is_given) {
    field = static_cast<T>(Reader::real(x.value, x.name));
    ((is_given = 1), ...);
  }
};

/// The C API would take 0 for no value.
struct Positive : Real {
  static void read(Given x, auto& field) {
    Real::read(x, field);
    require(field > 0, "{} is {}; it must be positive, or None", x.name, field);
  }
};

struct Count {
  static constexpr const char* kName = "integer";
  template <class T>
  void read(Given x, T& field) const {
    field = static_cast<T>(Reader::integer(x.value, x.name, 1, most));
  }
  int64_t most = INT32_MAX;
};

/// One of some words, which the C API numbers from 1.
struct Choice {
  static constexpr const char* kName = "text";
  void read(Given x, int32_t& field) const {
    field = nb::cast<int32_t>(package::chosen(x.value, x.name, words));
  }
  const char* words;
};

struct Seed {
  static constexpr const char* kName = "seed";
  static void read(Given x, uint64_t& field) {
    if (!PyLong_CheckExact(x.value.ptr()) || !nb::try_cast(x.value, field))
      field = nb::cast<uint64_t>(package::checked_seed(x.value, x.name));
  }
};

struct Window {
  static constexpr const char* kName = "window";
  static void read(Given x, int64_t& left, int64_t& right, int32_t& is_given) {
    const nb::object sides = package::window_sides(x.value);
    left = Reader::integer(sides[0], x.name, -1, INT64_MAX);
    right = Reader::integer(sides[1], x.name, -1, INT64_MAX);
    is_given = 1;
  }
};

struct Arithmetic {
  static constexpr const char* kName = "text";
  static void read(Given x, const char*& field) {
    field = nb::cast<const char*>(package::checked_arithmetic(x.value));
  }
};

/// The keys and the values are checked against it.
struct CacheType {
  static constexpr const char* kName = "text";
  static void read(Given x, nb::handle& field) { field = x.value; }
};

template <attnc_tensor (Reader::*kRead)(nb::handle, const char*)>
struct Tensor {
  static constexpr const char* kName = "array";
  static void read(Given x, attnc_tensor& field) { field = (x.reader.*kRead)(x.value, x.name); }
};
using Mask = Tensor<&Reader::mask>;
using Scales = Tensor<&Reader::column>;
using Tokens = Tensor<&Reader::tokens>;

/// A list of a given shape. Each extent that may be any goes into a field of its own.
template <class T>
struct List {
  static constexpr const char* kName = std::floating_point<T> ? "float32" : "int32";
  explicit List(std::same_as<int64_t> auto... extents)
      : shape{extents...}, rank(sizeof...(extents)) {}

  void read(Given x, const T*& field, std::same_as<int64_t> auto&... extents) const {
    const Reader::List<T> list = x.reader.list<T>(x.value, x.name, {shape.data(), rank});
    field = list.data;
    const std::array<int64_t*, 2> open = {&extents...};
    for (size_t axis = 0, n = 0; axis < rank; ++axis) {
      if (shape[axis] == kAny && open[n]) *open[n++] = list.shape[axis];
    }
  }

  std::array<int64_t, 4> shape;
  size_t rank;
};
using Reals = List<float>;
using Integers = List<int32_t>;

/// Cumulative lengths, which also give the count of sequences.
struct Starts {
  static constexpr const char* kName = Integers::kName;
  static void read(Given x, const int32_t*& field, int64_t& sequences) {
    Integers(kAny).read(x, field, sequences);
    require(--sequences >= 0, "{} is empty; it needs at least a 0", x.name);
  }
};

/// One integer, or one for each sequence.
struct Offset {
  static constexpr const char* kName = "offset";
  void read(Given x, int64_t& one, int32_t& is_one, const int32_t*& each) const {
    const bool has_axes = !PyLong_Check(x.value.ptr()) && nb::hasattr(x.value, "ndim");
    if (has_axes ? nb::cast<int>(x.value.attr("ndim")) > 0 : PySequence_Check(x.value.ptr()) != 0) {
      Integers(sequences).read(x, each);
    } else {
      one = Reader::integer(x.value, x.name);
      is_one = 1;
    }
  }
  int64_t sequences;
};

/// One for each of a layer's tokens. A single row may serve every sequence.
struct Positions {
  static constexpr const char* kName = Integers::kName;
  void read(Given x, const int32_t*& field) const {
    const int64_t batch = tokens.shape[1];
    const int64_t length = tokens.shape[2];
    const nb::object rows = package::position_rows(x.value, batch, length, x.reader.gpu());
    Integers(batch, length).read({x.reader, rows, x.name}, field);
  }
  const attnc_tensor& tokens;
};

}  // namespace attnc::python::kinds
