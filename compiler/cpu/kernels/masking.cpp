// The kernels that decide which keys a row sees, and that change their scores.
#include <functional>
#include <numeric>

#include "compiler/base/params.h"
#include "compiler/cpu/builder/operands.h"
#include "compiler/cpu/kernels/kernels.h"
#include "dsl/algorithm/attention.h"
#include "dsl/algorithm/gradient.h"
#include "dsl/scalar/interval.h"

namespace attnc::compiler::cpu {
namespace {

using Halide::Int;
using Halide::Var;

std::vector<dsl::ParamValue> read_params(KernelBuilder& k, const void* const& member,
                                         const std::vector<dsl::Param>& params) {
  const std::string base = k.pointer(member);
  std::vector<dsl::ParamValue> values(params.size());
  for (size_t p = 0; p < params.size(); ++p) {
    const auto at = [&](size_t offset) { return Field{base, param_offset(params, p) + offset}; };
    const Halide::Type type = dsl::type_of(params[p].kind);
    dsl::ParamValue& value = values[p];
    for (int d = 0; d < params[p].rank; ++d) {
      value.shape.push_back(
          k.scalar(at(offsetof(abi::Param::Array, shape) + (d * sizeof(int32_t))), Int(32)));
    }
    if (params[p].rank > 0) {
      std::vector<Expr> strides(params[p].rank - 1);
      std::partial_sum(value.shape.rbegin(), value.shape.rend() - 1, strides.begin(),
                       std::multiplies());
      value.array = k.tile(at(0), strides, type);
    } else {
      value.scalar = type.is_bool() ? k.scalar(at(0), Int(32)) != 0 : k.scalar(at(0), type);
    }
  }
  return values;
}

dsl::BlockOptions options_of(KernelBuilder& k, const abi::AdjustArgs& args, const dsl::Spec& spec,
                             bool chosen = false) {
  return {
      .batch = k.scalar(args.sequence.index),
      .q_offset = k.scalar(args.sequence.q_offset),
      .q_length = k.scalar(args.sequence.q_length),
      .kv_length = k.scalar(args.sequence.kv_length),
      .first_key = k.scalar(args.first_key),
      .chosen_keys = chosen ? k.tile(args.keys) : Func(),
      .argument_of =
          [&](abi::Step step) {
            return k.scalar(args.steps.arguments.at(abi::Steps::index_of(step)));
          },
      .score = spec.score,
      .mask = spec.mask,
      .minus_inf_hides = spec.minus_inf_hides,
      .params = read_params(k, args.params, spec.params),
  };
}

dsl::Attention algorithm_of(KernelBuilder& k, const abi::AdjustArgs& args,
                            const dsl::BlockOptions& options) {
  dsl::Attention a(options);
  k.given(a.position, k.tile(args.positions));
  k.given(a.head, k.tile(args.heads));
  return a;
}

/// A pass over a tile that gives each pair this value.
Func pass_of(const KernelBuilder& k, const dsl::Attention& a, const Expr& value) {
  const Func pass("pass");
  pass(a.j, a.i) = value;
  return vectorized(pass, k.lanes());
}

}  // namespace

int32_t steps_with_derivatives(const dsl::Spec& spec, const CpuTarget& target) {
  Kernel<abi::AdjustArgs> k(target);
  int32_t bits = 0;
  for (const dsl::Attention::Step& step : dsl::Attention(options_of(k, k.args, spec)).steps)
    bits |= step.derivative.defined() ? step.kind : 0;
  return bits;
}

// Each step is a pass of its own over a tile in L1. A pass costs about a hundredth of the products,
// an unused one costs nothing, and no combination of options needs a kernel of its own.
void adjust(Kernel<abi::AdjustArgs>& k, const dsl::Spec& spec, Adjusting kind) {
  const bool with_derivatives = kind == Adjusting::with_derivatives;
  const bool is_short = kind == Adjusting::short_tile;
  const auto laid = [&](const Func& f) { return is_short ? transposed(f) : f; };
  const dsl::Attention a =
      algorithm_of(k, k.args, options_of(k, k.args, spec, kind == Adjusting::chosen_keys));
  k.given(a.band_begin, k.tile(k.args.band_begins));
  k.given(a.band_end, k.tile(k.args.band_ends));
  k.given(a.slope, k.tile(k.args.slopes));
  k.given(a.mask_slope, k.tile(k.args.mask_slopes));
  const Expr bias_stride = k.scalar(k.args.bias_stride);
  k.given(a.bias, is_short
                      ? from_strips(k, k.tile(k.args.bias, {k.lanes(), bias_stride * k.lanes()}))
                      : k.tile(k.args.bias, {bias_stride}));

  const Expr steps = k.scalar(k.args.steps.taken);
  const Memory scores = (is_short ? short_tile : score_tile)(k, k.args.scores);
  const Memory derivatives = score_tile(k, k.args.derivatives);
  const Region tile = whole_tile(k, k.args.rows, k.args.vectors);
  const auto set_derivatives = [&](const Expr& value, const Expr& condition) {
    k.compute(pass_of(k, a, value), derivatives, tile, condition);
  };
  k.given(a.scores, laid(scores));
  if (with_derivatives) set_derivatives(1.0f, dsl::always());
  for (const dsl::Attention::Step& step : a.steps) {
    const Expr applies = (steps & int{step.kind}) != 0;
    if (with_derivatives && step.kind == abi::kScore) {
      k.compute(pass_of(k, a, a.spec_input(a.j, a.i)), score_tile(k, k.args.inputs), tile,
                k.scalar(k.args.keeps_inputs) != 0);
    }
    if (with_derivatives && step.derivative.defined())
      set_derivatives(derivatives.read(a.j, a.i) * step.derivative, applies);
    Func pass = vectorized(laid(step.after), k.lanes());
    // With the tile's rows inside, what a step gathers or divides for a vector is done only once.
    if (is_short) pass.reorder(a.j, a.i);
    if (!is_short && step.kind == abi::kMask) pass.reorder(a.i, a.j);
    k.compute(pass, scores, tile, applies);
    k.given(step.after, laid(scores));
  }
  k.shortcut_gathers();
}

void param_terms(Kernel<abi::ParamTermsArgs>& k, const dsl::Spec& spec) {
  const abi::AdjustArgs& at = k.args.at;
  const dsl::BlockOptions options = options_of(k, at, spec);
  const dsl::Attention a = algorithm_of(k, at, options);
  k.given(a.spec_input, score_tile(k, at.inputs));
  const Expr d_logit = score_tile(k, k.args.d_logits).read(a.j, a.i);
  const Memory terms = score_tile(k, k.args.terms);
  const Memory offsets = k.tile(k.args.offsets, {abi::kScoreStride});
  const Region tile = whole_tile(k, at.rows, at.vectors);
  const Expr wanted = k.scalar(k.args.site);
  for (int n = 0; const dsl::Site site : dsl::sites_of(spec.score)) {
    const auto [derivative, offset] = a.sensitivity(options, site);
    k.compute(pass_of(k, a, dsl::chain(d_logit, derivative)), terms, tile, wanted == n);
    k.compute(pass_of(k, a, offset), offsets, tile, wanted == n++);
  }
  k.shortcut_gathers();
}

void classify(Kernel<abi::ClassifyArgs>& k, const dsl::Spec& spec) {
  const auto range = [&](const int32_t& first, const int32_t& last) {
    return dsl::Interval{k.scalar(first), k.scalar(last)};
  };
  const abi::SequenceFacts& s = k.args.sequence;
  const dsl::Point<dsl::Interval> box = {
      .batch = range(s.index, s.index),
      .head = range(k.args.first_head, k.args.last_head),
      .query = range(k.args.first_query, k.args.last_query),
      .key = range(k.args.first_key, k.args.last_key),
      .row = range(k.args.first_row, k.args.last_row),
      .q_length = range(s.q_length, s.q_length),
      .kv_length = range(s.kv_length, s.kv_length),
  };
  const dsl::MaskBounds bounds =
      dsl::bound_mask(spec.mask, box, read_params(k, k.args.params, spec.params));
  for (dsl::Extremum scan : bounds.extrema) {
    scan.value.compute_root().update().atomic().vectorize(scan.over.x, k.lanes());
  }
  const Func visibility("visibility");
  visibility(Var("unit")) = select(bounds.always_visible, int{abi::kVisible},
                                   bounds.perhaps_visible, int{abi::kMixed}, int{abi::kHidden});
  k.compute(visibility, k.tile(k.args.visibility), {{0, 1}});
}

void scan_mask(Kernel<abi::ScanMaskArgs>& k) {
  const Func bias = k.tile(k.args.bias, {k.scalar(k.args.stride)});
  const Halide::RDom i(0, k.scalar(k.args.rows));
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
  k.compute(flags, k.tile(k.args.flags), {{0, k.scalar(k.args.vectors) * k.lanes()}});
}

}  // namespace attnc::compiler::cpu
