// A layer's weights without some of its heads.
#include <attnc/attnc.h>

#include <algorithm>
#include <deque>

#include "runtime/base/error.h"
#include "runtime/base/structs.h"
#include "runtime/base/tensor.h"
#include "runtime/call/layer/layer_shape.h"
#include "runtime/call/layer/pruning.h"

using namespace attnc::runtime;  // NOLINT(google-build-using-namespace)

struct attnc_pruned {
  using Indices = std::vector<int64_t>;

  attnc_pruned(const attnc_layer_config& whole, const LayerShape& shape, const HeadSet& kept)
      : config(whole), heads(kept.heads) {
    for (const MatrixField& field : kMatrixFields) {
      const attnc_matrix& from = whole.*field.given;
      if (!is_present(from)) continue;
      const Slice slice = shape.slice(field.role, kept);
      config.*field.given =
          field.is_bias ? copy(from, {0}, slice.rows) : copy(from, slice.rows, slice.columns);
    }
    config.kept_heads = heads.data();
    config.kept_count = std::ssize(heads);
  }

  attnc_matrix copy(const attnc_matrix& from, const Indices& rows, const Indices& columns) {
    const int64_t size = element_size(from.dtype);
    std::byte* const start = storage.emplace_back(rows.size() * columns.size() * size).data();
    std::byte* to = start;
    for (const int64_t row : rows) {
      for (const int64_t column : columns) {
        const int64_t index = (row * from.row_stride) + (column * from.column_stride);
        to = std::copy_n(static_cast<const std::byte*>(from.data) + (index * size), size, to);
      }
    }
    return attnc_dense(start, from.dtype, std::ssize(rows), std::ssize(columns));
  }

  attnc_layer_config config;
  std::vector<int32_t> heads;
  std::deque<std::vector<std::byte>> storage;
};

attnc_status attnc_prune(const attnc_layer_config* config, const int32_t* heads, int64_t count,
                         attnc_pruned** pruned) {
  return guarded([&] {
    attnc_pruned*& result = non_null(pruned, "pruned");
    const attnc_layer_config whole = checked_struct(config, "config");
    const LayerShape shape(whole);
    require(count == 0 || (count > 0 && heads),
            "the list to prune is null, or has a negative count");
    if (whole.norm_across_heads) unsupported("a layer with norm_across_heads cannot be pruned");
    const int64_t kv_heads = whole.kv_heads == 0 ? whole.heads : whole.kv_heads;
    const Pruning plan = plan_pruning(shape.map.stored.heads, std::span(heads, count), whole.heads,
                                      kv_heads, shape.head_dim);
    result = new attnc_pruned(whole, shape, {plan.kept_heads, whole.heads / kv_heads});
  });
}

const attnc_layer_config* attnc_pruned_config(const attnc_pruned* pruned) {
  return pruned ? &pruned->config : nullptr;
}

void attnc_pruned_destroy(attnc_pruned* pruned) { delete pruned; }
