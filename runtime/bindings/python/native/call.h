// The arguments of attention, as the package passes them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/base/tensor.h"
#include "runtime/bindings/python/native/library.h"

namespace attnc::python {

/// Returns a view of an array of bytes as the blocks of `type`. The package has checked its width.
inline attnc_tensor as_blocks(attnc_tensor bytes, attnc_dtype type) {
  bytes.dtype = type;
  bytes.shape[3] = bytes.shape[3] / bytes_in(runtime::kernel_type(type), abi::kBlock) * abi::kBlock;
  return bytes;
}

/// Whether the span of the output meets that of an input.
inline bool may_overwrite_input(const attnc_attention_args& a) {
  const auto span = [](const attnc_tensor& t) {
    if (!runtime::is_present(t) || runtime::is_empty(t)) return runtime::Range{};
    const auto first = reinterpret_cast<intptr_t>(t.data);
    runtime::Range bytes = {first, first + runtime::row_bytes(t)};
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t reach = (t.shape[axis] - 1) * t.strides[axis] * runtime::element_size(t.dtype);
      (reach < 0 ? bytes.begin : bytes.end) += reach;
    }
    return bytes;
  };
  const runtime::Range out = span(a.out);
  return std::ranges::any_of(std::array{&a.q, &a.k, &a.v, &a.mask, &a.k_scales, &a.v_scales},
                             [&](const attnc_tensor* t) { return !(out & span(*t)).empty(); });
}

/// attnc_attention_args, from a dict with the names of its fields.
struct Call {
  Call(const Library& library, const nb::dict& fields) {
    using Args = attnc_attention_args;
    static const std::map<std::string_view, attnc_tensor Args::*> kTensors = {
        {"q", &Args::q},
        {"k", &Args::k},
        {"v", &Args::v},
        {"out", &Args::out},
        {"lse", &Args::lse},
        {"mask", &Args::mask},
        {"k_scales", &Args::k_scales},
        {"v_scales", &Args::v_scales}};
    static const std::map<std::string_view, const int32_t* Args::*> kLists = {
        {"q_offsets", &Args::q_offsets},
        {"kv_lengths", &Args::kv_lengths},
        {"q_starts", &Args::q_starts},
        {"kv_starts", &Args::kv_starts},
        {"page_table", &Args::page_table}};
    for (const auto [key, value] : fields) {
      const auto name = nb::cast<std::string_view>(key);
      if (const auto tensor = kTensors.find(name); tensor != kTensors.end()) {
        args.*tensor->second = views.tensor(value);
      } else if (const auto list = kLists.find(name); list != kLists.end()) {
        args.*list->second = views.data<int32_t>(value);
      } else if (name == "params") {
        params.emplace(fill_params(library, value, views)).attach(args);
      } else {
        set_option(name, value);
      }
    }
    for (attnc_tensor* t : {&args.k, &args.v}) {
      if (block_type != ATTNC_NONE && runtime::is_present(*t)) *t = as_blocks(*t, block_type);
    }
  }

  void set_option(std::string_view name, nb::handle value) {
    if (name == "causal") {
      args.causal = nb::cast<bool>(value) ? 1 : 0;
    } else if (name == "scale") {
      args.has_scale = 1;
      args.scale = static_cast<float>(nb::cast<double>(value));
    } else if (name == "softcap") {
      args.softcap = static_cast<float>(nb::cast<double>(value));
    } else if (name == "dropout") {
      args.dropout = nb::cast<double>(value);
    } else if (name == "dropout_seed") {
      args.dropout_seed = nb::cast<uint64_t>(value);
    } else if (name == "arithmetic") {
      arithmetic = text_or_null(value);
    } else if (name == "window") {
      args.has_window = 1;
      std::tie(args.window_left, args.window_right) = nb::cast<std::pair<int64_t, int64_t>>(value);
    } else if (name == "cache_dtype") {
      block_type = nb::cast<attnc_dtype>(value);
    } else if (name == "indices") {
      const attnc_tensor indices = views.tensor(value);
      args.indices = static_cast<const int32_t*>(indices.data);
      args.index_heads = indices.shape[1];
      args.index_count = indices.shape[3];
    } else if (name == "q_offset") {
      args.has_q_offset = 1;
      args.q_offset = nb::cast<int64_t>(value);
    } else if (name == "alibi_slopes" || name == "sinks") {
      (name == "sinks" ? args.sinks : args.alibi_slopes) = views.data<float>(value);
    } else if (name == "mask_slopes") {
      args.mask_slopes = views.data<float>(value);
    } else if (name == "sequences" || name == "pages_per_sequence") {
      (name == "sequences" ? args.sequences : args.pages_per_sequence) = nb::cast<int64_t>(value);
    } else {
      throw nb::key_error(std::string(name).c_str());
    }
  }

  Views views;
  std::optional<runtime::ParamBlock> params;
  AttentionArgs args;
  const char* arithmetic = nullptr;
  attnc_dtype block_type = ATTNC_NONE;
};

}  // namespace attnc::python
