// The kernels that decide which keys a row sees, and that change their scores.
#include "compiler/base/params.h"
#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"
#include "dsl/algorithm/attention.h"
#include "dsl/scalar/interval.h"

namespace attnc::compiler::cpu {
namespace {

using Halide::Float;
using Halide::Int;
using Halide::Var;

constexpr int bit_of(dsl::Adjustment step) { return 1 << static_cast<int>(step); }
static_assert(bit_of(dsl::Adjustment::scale) == abi::kScale);
static_assert(bit_of(dsl::Adjustment::band) == abi::kBand);

std::vector<dsl::ParamValue> read_params(KernelBuilder& k, const Field& field,
                                         const std::vector<dsl::Param>& params) {
  const std::string base = k.pointer(field);
  std::vector<dsl::ParamValue> values(params.size());
  for (size_t p = 0; p < params.size(); ++p) {
    const auto at = [&](size_t offset) {
      return Field{base, param_offset(params, p) + offset, "param"};
    };
    const Halide::Type type = dsl::type_of(params[p].kind);
    dsl::ParamValue& value = values[p];
    for (int d = 0; d < params[p].rank; ++d) {
      value.shape.push_back(
          k.scalar(at(offsetof(abi::Param::Array, shape) + (d * sizeof(int32_t)))));
    }
    if (params[p].rank > 0) {
      value.array = k.tile(at(0), {value.shape.begin() + 1, value.shape.end()}, type);
    } else {
      value.scalar = type.is_bool() ? k.scalar(at(0)) != 0 : k.scalar(at(0), type);
    }
  }
  return values;
}

}  // namespace

// Each step is a pass of its own over a tile in L1. A pass costs about a hundredth of the products,
// an unused one costs nothing, and no combination of options needs a kernel of its own.
void adjust(KernelBuilder& k, const dsl::Spec& spec, bool with_derivatives) {
  const dsl::Attention a({
      .batch = k.scalar(ATTNC_ARG(AdjustArgs, batch)),
      .first_key = k.scalar(ATTNC_ARG(AdjustArgs, first_key)),
      .scale = k.scalar(ATTNC_ARG(AdjustArgs, scale), Float(32)),
      .softcap = k.scalar(ATTNC_ARG(AdjustArgs, softcap), Float(32)),
      .score = spec.score,
      .mask = spec.mask,
      .params = read_params(k, ATTNC_ARG(AdjustArgs, params), spec.params),
  });
  k.given(a.position, k.tile(ATTNC_ARG(AdjustArgs, positions), {}, Int(32)));
  k.given(a.head, k.tile(ATTNC_ARG(AdjustArgs, heads), {}, Int(32)));
  k.given(a.band_begin, k.tile(ATTNC_ARG(AdjustArgs, band_begins), {}, Int(32)));
  k.given(a.band_end, k.tile(ATTNC_ARG(AdjustArgs, band_ends), {}, Int(32)));
  k.given(a.slope, k.tile(ATTNC_ARG(AdjustArgs, slopes), {}));
  k.given(a.bias,
          k.tile(ATTNC_ARG(AdjustArgs, bias), {k.scalar(ATTNC_ARG(AdjustArgs, bias_stride))}));

  const Expr steps = k.scalar(ATTNC_ARG(AdjustArgs, steps));
  const Memory scores = score_tile(k, ATTNC_ARG(AdjustArgs, scores));
  const Memory derivatives = score_tile(k, ATTNC_ARG(AdjustArgs, derivatives));
  const Region tile = whole_tile(k, ATTNC_ARG(AdjustArgs, rows), ATTNC_ARG(AdjustArgs, vectors));
  const auto set_derivatives = [&](const Expr& value, const Expr& condition) {
    const Func chained("chained");
    chained(a.j, a.i) = value;
    k.compute(vectorized(chained, k.lanes()), derivatives, tile, condition);
  };
  k.given(a.scores, scores);
  if (with_derivatives) set_derivatives(1.0f, dsl::always());
  for (const dsl::Attention::Step& step : a.steps) {
    const Expr applies = (steps & bit_of(step.kind)) != 0;
    if (with_derivatives && step.derivative.defined())
      set_derivatives(derivatives.read(a.j, a.i) * step.derivative, applies);
    Func pass = vectorized(step.after, k.lanes());
    // With rows inside, what a mask gathers or divides for its keys is done once for all rows.
    if (step.kind == dsl::Adjustment::mask) pass.reorder(a.i, a.j);
    k.compute(pass, scores, tile, applies);
  }
}

void classify(KernelBuilder& k, const dsl::Spec& spec) {
  const auto range = [&](const Field& first, const Field& last) {
    return dsl::Interval{k.scalar(first), k.scalar(last)};
  };
  const dsl::Point<dsl::Interval> box = {
      .batch = range(ATTNC_ARG(ClassifyArgs, batch), ATTNC_ARG(ClassifyArgs, batch)),
      .head = range(ATTNC_ARG(ClassifyArgs, first_head), ATTNC_ARG(ClassifyArgs, last_head)),
      .query = range(ATTNC_ARG(ClassifyArgs, first_query), ATTNC_ARG(ClassifyArgs, last_query)),
      .key = range(ATTNC_ARG(ClassifyArgs, first_key), ATTNC_ARG(ClassifyArgs, last_key)),
  };
  const dsl::MaskBounds bounds =
      dsl::bound_mask(spec.mask, box, read_params(k, ATTNC_ARG(ClassifyArgs, params), spec.params));
  for (dsl::Extremum scan : bounds.extrema) {
    scan.value.compute_root().update().atomic().vectorize(scan.over.x, k.lanes());
  }
  const Func visibility("visibility");
  visibility(Var("unit")) = select(bounds.always_visible, int{abi::kVisible},
                                   bounds.perhaps_visible, int{abi::kMixed}, int{abi::kHidden});
  k.compute(visibility, k.tile(ATTNC_ARG(ClassifyArgs, visibility), {}, Int(32)), {{0, 1}});
}

void scan_mask(KernelBuilder& k) {
  const Func bias =
      k.tile(ATTNC_ARG(ScanMaskArgs, bias), {k.scalar(ATTNC_ARG(ScanMaskArgs, stride))});
  const Halide::RDom i(0, k.scalar(ATTNC_ARG(ScanMaskArgs, rows)));
  const Var j("j");
  const auto flag = [](const Expr& condition, abi::MaskFlag bit) {
    return select(Halide::strict_float(condition), int{bit}, 0);
  };
  Func seen("seen");
  seen(j) = 0;
  seen(j) = seen(j) | flag(bias(j, i) != -dsl::kInfinity, abi::kSomeVisible) |
            flag(bias(j, i) != 0.0f, abi::kSomeNonZero);
  const Func flags("flags");
  flags(j) = seen(j);
  seen.compute_at(vectorized(flags, k.lanes()), j).vectorize(j).update().vectorize(j);
  k.compute(flags, k.tile(ATTNC_ARG(ScanMaskArgs, flags), {}, Int(32)),
            {{0, k.scalar(ATTNC_ARG(ScanMaskArgs, vectors)) * k.lanes()}});
}

}  // namespace attnc::compiler::cpu
