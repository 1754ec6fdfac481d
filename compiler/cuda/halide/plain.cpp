// The Halide schedule of attention for a GPU. Every operand is staged as f32 in shared memory, so
// one kernel serves all types, strides and alignments.
#include <algorithm>

#include "compiler/cuda/common/work.h"
#include "compiler/cuda/halide/block_builder.h"

namespace attnc::compiler::cuda {
namespace {

using dsl::DType;

/// The width of a thread's tile in both products, which is one 16-byte read of keys or values.
constexpr int kVector = 4;

#define ARG(member) ATTNC_ATTEND(b_.values(), member)

class PlainAttention {
 public:
  PlainAttention(const dsl::Spec& spec, dsl::HeadShape head)
      : spec_(spec),
        s_(default_plain(head)),
        b_(sizeof(abi::cuda::AttendArgs), s_.threads),
        params_(b_.values().read_params(spec.params)),
        work_(b_.values(), s_.rows),
        dim_(width_of(head.dim, ARG(dim))),
        value_dim_(width_of(head.value_dim, ARG(value_dim))),
        first_key_(b_.values().variable()),
        a_(algorithm()) {}

  Compiled build(const Symbol& symbol) {
    b_.when(work_.row_count() > 0, [&] {
      begin();
      const auto [begin, end] = work_.keys(s_.keys);
      b_.loop(first_key_, begin, end, s_.keys, [&] {
        const auto [perhaps, always] = work_.classify(spec_, params_, first_key_, s_.keys);
        b_.when(perhaps, [&] {
          score(always);
          fold();
        });
      });
      finish();
    });
    return b_.finish(symbol, s_.rows, s_.keys);
  }

 private:
  struct Width {
    Expr exact, padded;
    int most;
  };

  Width width_of(int known, const Expr& argument) {
    if (known == dsl::HeadShape::kAny) {
      return {argument, b_.values().bind((argument + kVector - 1) / kVector) * kVector,
              dsl::kMaxHeadDim};
    }
    const int padded = (known + kVector - 1) / kVector * kVector;
    return {known, padded, padded};
  }

  dsl::Attention algorithm() const {
    dsl::BlockOptions options = work_.options(spec_, params_, first_key_, s_.keys);
    options.dim = dim_.padded;
    return dsl::Attention(options);
  }

  /// Computes an input that depends only on the row, once.
  void tabulate(const Func& input, Expr (Work::*of_row)(const Expr&) const) {
    const Memory table = b_.shared(s_.rows, input.type());
    b_.fill(table, {s_.rows}, [&](const Expr& i) { return (work_.*of_row)(i); });
    b_.given(input, table);
  }

  void begin() {
    const Memory queries = b_.shared(dim_.most, s_.rows);
    b_.fill(queries, {dim_.padded, s_.rows}, [&](const Expr& d, const Expr& i) {
      const Expr address = advance(work_.row_address(work_.q, i), d, size_of(ARG(type)));
      return Halide::strict_float(load_widened(ARG(type), spec_.dtypes, address, d < dim_.exact) *
                                  ARG(query_factor));
    });
    b_.given(a_.query, queries);
    tabulate(a_.position, &Work::position);
    tabulate(a_.head, &Work::head);
    tabulate(a_.band_begin, &Work::band_begin);
    tabulate(a_.band_end, &Work::band_end);
    b_.given(a_.slope, func_of([&](const Expr& i) { return work_.slope(i); }));
    b_.given(a_.bias, func_of([&](const Expr& j, const Expr& i) {
               return work_.bias(i, first_key_ + j,
                                 {DType::f32, DType::f16, DType::bf16, DType::boolean});
             }));
    for (const Func& scale : {a_.key_scale, a_.value_scale})
      b_.given(scale, func_of([](const Expr&) { return 1.0f; }));  // Staging applies them.

    b_.fill(max_, {s_.rows}, [](const Expr&) { return dsl::kLowest; });
    b_.fill(sum_, {s_.rows}, [&](const Expr& i) { return work_.initial_sum(i); });
    b_.fill(values_, {value_dim_.padded, s_.rows}, [](const Expr&, const Expr&) { return 0.0f; });
    b_.given(a_.prior.max, max_);
    b_.given(a_.prior.sum, sum_);
    b_.given(a_.prior.values, values_);
    b_.barrier();
  }

  /// Returns a block of keys or values, indexed (d, j) and padded with zeros.
  Func read_cache(const View& tensor, const View& scales, const Width& width) {
    const Memory rows = b_.shared(s_.keys, Halide::UInt(64));
    const Memory factors = b_.shared(s_.keys);
    b_.fill(rows, {s_.keys},
            [&](const Expr& j) { return work_.key_address(tensor, first_key_ + j); });
    b_.fill(factors, {s_.keys}, [&](const Expr& j) {
      const Expr address = work_.key_address(scales, first_key_ + j);
      return select(scales.is_present(), load(Halide::Float(32), address, scales.is_present()),
                    1.0f);
    });
    b_.barrier();
    std::vector<DType> types = spec_.cache_dtypes;
    std::erase_if(types, [](DType type) { return is_blocked(type); });  // The runtime refuses them.
    return func_of([&](const Expr& d, const Expr& j) {
      const Expr address = advance(rows.read(j), d, size_of(ARG(cache_type)));
      const Expr wanted = d < width.exact && work_.has_key(first_key_ + j);
      return Halide::strict_float(select(
          wanted, load_widened(ARG(cache_type), types, address, wanted) * factors.read(j), 0.0f));
    });
  }

  /// Returns the tallest tile, of up to 4 rows, that still gives every thread some work.
  int tile_rows(int columns) const {
    const int rows = s_.rows * (columns / kVector) / s_.threads;
    return rows >= 4 ? 4 : std::clamp(rows, 1, 2);
  }

  void score(const Expr& always_visible) {
    // Keys are stored transposed, so that adjacent threads read adjacent words in the product. In
    // this copy, adjacent threads run along one key, so that their global loads coalesce.
    const Func keys = read_cache(work_.k, work_.k_scales, dim_);
    const Func transposed = func_of([&](const Expr& j, const Expr& d) { return keys(d, j); });
    b_.compute(b_.spread_down(transposed), keys_, {s_.keys, dim_.padded});
    b_.given(a_.key, func_of([&](const Expr& d, const Expr& j) { return keys_.read(j, d); }));
    b_.barrier();
    b_.compute(b_.spread_product(a_.scores, a_.dot, kVector, tile_rows(s_.keys)), scores_,
               {s_.keys, s_.rows});
    b_.barrier();

    // Each step gives a thread the same scores, so no barrier comes between them.
    for (const dsl::Attention::Step& step : a_.steps) {
      Expr needed = work_.needs(step.kind, first_key_, s_.keys);
      if (step.kind == abi::kMask) needed = !always_visible;
      b_.when(needed, [&] { b_.compute(b_.spread(step.after), scores_, {s_.keys, s_.rows}); });
    }
  }

  void fold() {
    // The values overwrite the keys. The barrier in read_cache also waits for the last score step.
    b_.compute(b_.spread(read_cache(work_.v, work_.v_scales, value_dim_)), cache_values_,
               {value_dim_.padded, s_.keys});
    b_.given(a_.value, cache_values_);
    const Memory new_max = b_.shared(s_.rows);
    b_.compute(b_.spread(a_.result.max), new_max, {s_.rows});
    b_.barrier();
    b_.compute(b_.spread(a_.weights), scores_, {s_.keys, s_.rows});
    b_.compute(b_.spread(a_.rescale), b_.shared(s_.rows), {s_.rows});
    b_.barrier();
    b_.fill(max_, {s_.rows}, [&](const Expr& i) { return new_max.read(i); });
    b_.compute(b_.spread(a_.result.sum), sum_, {s_.rows});
    b_.compute(
        b_.spread_product(a_.result.values, a_.block_values, kVector, tile_rows(value_dim_.most)),
        values_, {value_dim_.padded, s_.rows});
    b_.barrier();
  }

  void finish() {
    const auto each_value = [&](const std::function<void(const Expr&, const Expr&)>& body) {
      b_.share(work_.row_count() * value_dim_.exact, [&](const Expr& n) {
        const Expr i = quotient(n, value_dim_.exact);
        body(n - (i * value_dim_.exact), i);
      });
    };
    const auto at = [](const auto&... index) { return BlockBuilder::at(index...); };
    const auto epilogue = [&](const Expr& i) {
      return work_.epilogue(i, at(max_, i), at(sum_, i));
    };
    b_.when(ARG(splits) == 1, [&] {
      each_value([&](const Expr& x, const Expr& i) {
        b_.store_as(ARG(type), advance(work_.row_address(work_.out, i), x, size_of(ARG(type))),
                    dsl::weighted_mean(at(values_, x, i), epilogue(i).factor, ARG(limit)));
      });
      b_.share(select(work_.lse.is_present(), work_.row_count(), 0), [&](const Expr& i) {
        b_.store(work_.row_address(work_.lse, i), epilogue(i).log_sum_exp);
      });
    });
    b_.when(ARG(splits) > 1, [&] {
      const auto slot = [&](const Expr& x, const Expr& i) {
        return advance(work_.partial_address(b_.values().block_y(), i), x, 4);
      };
      each_value([&](const Expr& x, const Expr& i) { b_.store(slot(x, i), at(values_, x, i)); });
      b_.share(work_.row_count(), [&](const Expr& i) {
        b_.store(slot(value_dim_.exact, i), at(max_, i));
        b_.store(slot(value_dim_.exact + 1, i), at(sum_, i));
      });
    });
  }

  const dsl::Spec& spec_;
  PlainSchedule s_;
  BlockBuilder b_;
  std::vector<dsl::ParamValue> params_;
  Work work_;
  Width dim_, value_dim_;
  Expr first_key_;
  dsl::Attention a_;
  Memory max_ = b_.shared(s_.rows);
  Memory sum_ = b_.shared(s_.rows);
  Memory values_ = b_.shared(value_dim_.most, s_.rows);
  Memory scores_ = b_.shared(s_.keys, s_.rows);
  Memory keys_ = b_.shared(s_.keys, dim_.most);
  Memory cache_values_ = b_.shared_with(keys_, value_dim_.most, s_.keys);
};

}  // namespace

Compiled plain_attention(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head) {
  return PlainAttention(spec, head).build(symbol);
}

#undef ARG

}  // namespace attnc::compiler::cuda
