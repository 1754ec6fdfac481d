#include "runtime/call/results.h"

#include <string_view>
#include <utility>

#include "runtime/base/error.h"

namespace attnc::runtime {
namespace {

void check_gradient_inputs(const attnc_attention_args& args, const attnc_gradient_args& g) {
  if (args.page_table || is_quantised(args.k.dtype) || is_quantised(args.v.dtype)) {
    unsupported(
        "a paged or quantised cache has no gradient; pass contiguous floating keys and values");
  }
  if (args.index_heads != 0)
    unsupported("indices have no backward pass; pass the same keys as a boolean mask");
  require(is_present(args.lse),
          "the backward pass needs lse; ask the forward pass for it, and pass it with out");
  check_input(g.d_out, "d_out", args.out.dtype, shape_of(args.out));
  if (is_present(g.d_lse)) check_input(g.d_lse, "d_lse", ATTNC_F32, shape_of(args.lse));
  if (args.mask_slopes && is_present(g.d_mask))
    unsupported("a mask with mask_slopes has no gradient; multiply it by them first");
  require(!g.d_sinks || args.sinks, "d_sinks is given, but there are no sinks");
  require(!is_present(g.d_mask) || is_float(args.mask.dtype),
          "d_mask is given, but the mask is {}; only an additive one has a gradient",
          type_name(args.mask.dtype));
}

void check_gradient_outputs(const attnc_attention_args& args, const attnc_gradient_args& g) {
  using Named = std::pair<const attnc_tensor*, std::string_view>;
  const auto all = std::to_array<Named>({{&g.d_q, "d_q"},
                                         {&g.d_k, "d_k"},
                                         {&g.d_v, "d_v"},
                                         {&g.d_mask, "d_mask"},
                                         {&args.q, "q"},
                                         {&args.k, "k"},
                                         {&args.v, "v"},
                                         {&args.mask, "mask"},
                                         {&args.out, "out"},
                                         {&args.lse, "lse"},
                                         {&g.d_out, "d_out"},
                                         {&g.d_lse, "d_lse"}});
  constexpr size_t kOutputs = 4;  // each followed, that far on, by what it is the gradient of
  for (size_t n = 0; n < kOutputs; ++n) {
    const auto [gradient, name] = all.at(n);
    if (!is_present(*gradient)) continue;
    const attnc_tensor& of = *all.at(n + kOutputs).first;
    check_output(*gradient, name, gradient == &g.d_mask ? ATTNC_F32 : of.dtype, shape_of(of));
    check_data(*gradient, name);
    for (const auto& [other, other_name] : all) {
      require(
          other == gradient || is_empty(of) || is_empty(*other) || other->data != gradient->data,
          "{} is the same memory as {}", name, other_name);
    }
  }
}

}  // namespace

void check_gradients(const attnc_attention_args& args, const attnc_gradient_args& gradients) {
  check_gradient_inputs(args, gradients);
  check_gradient_outputs(args, gradients);
}

WantedParams::WantedParams(const attnc_library& library, const Problem& problem,
                           const attnc_gradient_args& gradients) {
  const int64_t count = gradients.d_param_count;
  require(count >= 0 && count <= library.param_count,
          "d_param_count is {}, but library '{}' has {} params", count, library.name,
          library.param_count);
  require(count == 0 || gradients.d_params, "d_param_count is {}, but d_params is null", count);
  if (count > 0) problem.check_params(library);
  list = {gradients.d_params, static_cast<size_t>(count)};
  const std::span params(library.params, library.param_count);
  for (int64_t n = 0; n < count; ++n) {
    require(list[n].name != nullptr, "d_params[{}] has no name", n);
    const std::string_view name = list[n].name;
    const auto param = std::ranges::find(params, name, &abi::Param::name);
    require(param != params.end(), "d_params names '{}', which library '{}' lacks", name,
            library.name);
    require(param->kind == abi::Param::kReal, "the param '{}' is not real, so it has no gradient",
            name);
    indices.at(n) = i32(param - params.begin());
    require(std::ranges::count(std::span(indices).first(n), indices.at(n)) == 0,
            "d_params names '{}' twice", name);
    elements.at(n) = elements_in(problem.array(library, *param));
  }
}

void check_data(std::span<const attnc_param_gradient> d_params) {
  for (const attnc_param_gradient& each : d_params)
    require(each.data != nullptr, "the data of '{}' in d_params is null", each.name);
}

void check_merge(const attnc_merge_args& args) {
  require(args.parts >= 1 && args.parts <= kMaxExtent, "parts is {}; there must be at least one",
          args.parts);
  const attnc_tensor& first = non_null(args.outs, "outs");
  non_null(args.lses, "lses");
  require(is_float(first.dtype), "outs[0] is {}, but it must be f32, f16 or bf16",
          type_name(first.dtype));
  require(first.shape[kColumn] <= kMaxHeadDim, "outs[0] has dimension {}; the limit is {}",
          first.shape[kColumn], kMaxHeadDim);
  for (int64_t p = 0; p < args.parts; ++p) {
    check_input(args.outs[p], fmt::format("outs[{}]", p), first.dtype, shape_of(first));
    check_input(args.lses[p], fmt::format("lses[{}]", p), ATTNC_F32, shape_like(first, 1));
  }
  check_output(args.out, "out", first.dtype, shape_of(first));
  check_data(args.out, "out");
  if (is_present(args.lse)) check_output(args.lse, "lse", ATTNC_F32, shape_like(first, 1));
  check_data(args.lse, "lse");
}

}  // namespace attnc::runtime
