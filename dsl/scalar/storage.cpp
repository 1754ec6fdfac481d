#include "dsl/scalar/storage.h"

#include <cstdint>

namespace attnc::dsl {

using Halide::cast;
using Halide::reinterpret;

Halide::Type storage_type(DType type) {
  switch (type) {
    case DType::f32: return Halide::Float(32);
    case DType::i8: return Halide::Int(8);
    case DType::boolean: return Halide::UInt(8);
    default: return Halide::UInt(16);
  }
}

Expr widen(const Expr& stored, DType type) {
  switch (type) {
    case DType::f16: return cast<float>(reinterpret<Halide::float16_t>(stored));
    case DType::bf16: return reinterpret<float>(cast<uint32_t>(stored) << 16);
    case DType::boolean: return select(stored != 0, 0.0f, -kInfinity);
    default: return cast<float>(stored);
  }
}

Expr narrow(const Expr& value, DType type) {
  // Halide's conversions turn some NaNs into infinity: to bf16 always, and to f16 without F16C.
  const Expr bits = reinterpret<uint32_t>(value);
  const auto keeping_nan = [&](const Expr& narrowed) {
    return cast<uint16_t>(select((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FFF, narrowed));
  };
  switch (type) {
    case DType::f16: return keeping_nan(reinterpret<uint16_t>(cast<Halide::float16_t>(value)));
    case DType::bf16: return keeping_nan((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
    case DType::i8: return cast<int8_t>(cast<int32_t>(round(clamp(value, -127.0f, 127.0f))));
    default: return value;
  }
}

RowScale::RowScale(const Func& values, const Expr& width)
    : x(0, width, "x"), peak("peak"), scale("scale") {
  const Var row("row");
  peak(row) = 0;
  peak(row) = max(peak(row), reinterpret<int32_t>(values(x, row)) & 0x7FFFFFFF);
  scale(row) = Halide::strict_float(reinterpret<float>(peak(row)) / 127.0f);
}

Func placeholder(const std::string& name, int dimensions, Halide::Type type) {
  return Halide::ImageParam(type, dimensions, unique_name(name));
}

}  // namespace attnc::dsl
