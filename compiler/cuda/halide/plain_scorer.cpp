#include "compiler/cuda/halide/plain_scorer.h"

#include <algorithm>

namespace attnc::compiler::cuda {
namespace {

/// The width of a thread's tile in every product, which is one 16-byte read of keys or values.
constexpr int kVector = 4;

}  // namespace

#define ARG(member) ATTNC_ATTEND(b_.values(), member)

PlainScorer::PlainScorer(const dsl::Spec& spec, dsl::HeadShape head, const PlainSchedule& schedule,
                         size_t argument_bytes, Keeps keeps)
    : spec_(spec),
      s_(schedule),
      b_(argument_bytes, s_.threads),
      params_(b_.values().read_params(spec.params)),
      work_(b_.values(), s_.rows, s_.keys, keeps),
      dim_(width_of(head.dim, ARG(dim))),
      value_dim_(width_of(head.value_dim, ARG(value_dim))),
      options_(padded_options()),
      a_(options_),
      keeps_(keeps) {
  b_.given(a_.slope, func_of([&](const Expr& i) { return work_.slope(i); }));
  b_.given(a_.bias, func_of([&](const Expr& j, const Expr& i) {
             return work_.bias(i, work_.first_key() + j, kMaskTypes);
           }));
  for (const Func& scale : {a_.key_scale, a_.value_scale})
    b_.given(scale, func_of([](const Expr&) { return 1.0f; }));  // Staging applies them.
}

PlainScorer::Width PlainScorer::width_of(int known, const Expr& argument) {
  if (known == dsl::HeadShape::kAny) {
    return {argument, b_.values().bind((argument + kVector - 1) / kVector) * kVector,
            dsl::kMaxHeadDim};
  }
  const int padded = (known + kVector - 1) / kVector * kVector;
  return {known, padded, padded};
}

dsl::BlockOptions PlainScorer::padded_options() const {
  dsl::BlockOptions options = work_.options(spec_, params_);
  options.dim = dim_.padded;
  return options;
}

void PlainScorer::walk(const std::function<void()>& body) {
  const auto [index, begin, end] = work_.walk();
  b_.loop(index, begin, end, keeps_ == Keeps::rows ? s_.keys : s_.rows,
          [&] { b_.when(work_.is_visible(options_), body); });
}

Memory PlainScorer::stage_rows(const View& tensor, const Width& width, const Expr& factor) {
  const Memory staged = b_.shared(width.most, s_.rows);
  b_.fill(staged, {width.padded, s_.rows}, [&](const Expr& d, const Expr& i) {
    const Expr address = advance(work_.row_address(tensor, i), d, size_of(ARG(type)));
    const Expr wanted = d < width.exact && i < work_.row_count();
    return Halide::strict_float(load_widened(ARG(type), spec_.dtypes, address, wanted) * factor);
  });
  return staged;
}

Memory PlainScorer::stage_queries() {
  const auto tabulate = [&](const Func& input, Expr (Work::*of_row)(const Expr&) const) {
    const Memory table = b_.shared(s_.rows, input.type());
    b_.fill(table, {s_.rows}, [&](const Expr& i) { return (work_.*of_row)(i); });
    b_.given(input, table);
  };
  tabulate(a_.position, &Work::position);
  tabulate(a_.head, &Work::head_name);
  tabulate(a_.band_begin, &Work::band_begin);
  tabulate(a_.band_end, &Work::band_end);
  const Memory queries = stage_rows(work_.q, dim_, ARG(query_factor));
  b_.given(a_.query, queries);
  return queries;
}

Func PlainScorer::stage(const View& tensor, const View& scales, const Width& width,
                        bool transposed) {
  const Expr& first = work_.first_key();
  const Memory addresses = b_.shared(s_.keys, Halide::UInt(64));
  const Memory factors = b_.shared(s_.keys);
  b_.fill(addresses, {s_.keys},
          [&](const Expr& j) { return work_.key_address(tensor, first + j); });
  b_.fill(factors, {s_.keys}, [&](const Expr& j) {
    const Expr address = work_.key_address(scales, first + j);
    return select(scales.is_present(), load(Halide::Float(32), address, scales.is_present()), 1.0f);
  });
  b_.barrier();

  std::vector<dsl::DType> types = spec_.cache_dtypes;
  std::erase_if(types, [](dsl::DType type) { return is_blocked(type); });  // They are refused.
  const auto element = [&](const Expr& d, const Expr& j) {
    const Expr address = advance(addresses.read(j), d, size_of(ARG(cache_type)));
    const Expr wanted = d < width.exact && work_.has_key(first + j);
    return Halide::strict_float(select(
        wanted, load_widened(ARG(cache_type), types, address, wanted) * factors.read(j), 0.0f));
  };
  if (transposed) {
    // Adjacent threads still run along one key, so that their global loads coalesce.
    b_.compute(b_.spread_down(func_of([&](const Expr& j, const Expr& d) { return element(d, j); })),
               columns_, {s_.keys, width.padded});
  } else {
    b_.fill(rows_, {width.padded, s_.keys}, element);
  }
  b_.barrier();
  return func_of([&](const Expr& d, const Expr& j) -> Expr {
    return transposed ? columns_.read(j, d) : rows_.read(d, j);
  });
}

void PlainScorer::compute_pairs(const Func& f, const Memory& to) {
  b_.compute(b_.spread(f), to, {s_.keys, s_.rows});
}

// A thread takes the tallest tile, of up to 4 rows, that still gives every thread some work.
void PlainScorer::multiply(const Func& f, const dsl::Reduction& sum, const Memory& to,
                           const Width& columns, int rows) {
  const int each = rows * (columns.most / kVector) / s_.threads;
  b_.compute(b_.spread_product(f, sum, kVector, each >= 4 ? 4 : std::clamp(each, 1, 2)), to,
             {columns.padded, rows});
  b_.barrier();
}

void PlainScorer::accumulate(const Func& f, const dsl::Product& product, const Memory& to,
                             const Width& columns, const Func& rescale) {
  const bool of_keys = keeps_ == Keeps::keys;
  const int rows = of_keys ? s_.keys : s_.rows;
  b_.when(repairs(), [&] {
    const Halide::RDom term(0, of_keys ? s_.rows : s_.keys);
    b_.fill(to, {columns.padded, rows}, [&](const Expr& x, const Expr& row) {
      const std::vector<Expr> pair = {of_keys ? row : Expr(term), of_keys ? Expr(term) : row};
      const Expr seen = Halide::strict_float(
          select(hidden_.read(pair) != 0, 0.0f, product.left(pair) * product.right(x, term)));
      const Expr prior = to.read(x, row);
      return (rescale.defined() ? rescale(row) * prior : prior) + sum(seen);
    });
    b_.barrier();
  });
  b_.when(!repairs(), [&] { multiply(f, product, to, columns, rows); });
}

void PlainScorer::note_hidden() {
  compute_pairs(func_of([&](const Expr& j, const Expr& i) {
                  const Expr is_hidden =
                      Halide::strict_float(scores_.read(j, i) == -dsl::kInfinity);
                  return select(is_hidden || i >= work_.row_count(), 1, 0);
                }),
                hidden_);
}

void PlainScorer::score(const std::function<void(const dsl::Attention::Step&)>& before) {
  b_.given(a_.key, stage_keys(true));
  multiply(a_.scores, a_.dot, scores_, all_keys(), s_.rows);
  for (const dsl::Attention::Step& step : a_.steps) {
    b_.when(work_.needs(step.kind, options_), [&] {
      if (before) before(step);
      compute_pairs(step.after, scores_);
    });
  }
}

void PlainScorer::start_softmax() {
  b_.fill(max_, {s_.rows}, [](const Expr&) { return dsl::kLowest; });
  b_.fill(sum_, {s_.rows}, [&](const Expr& i) { return work_.initial_sum(i); });
  b_.given(a_.prior.max, max_);
  b_.given(a_.prior.sum, sum_);
}

Memory PlainScorer::softmax() {
  const Memory new_max = b_.shared(s_.rows);
  const Memory rescale = b_.shared(s_.rows);
  b_.barrier();
  b_.compute(b_.spread(a_.result.max), new_max, {s_.rows});
  b_.barrier();
  compute_pairs(a_.weights, scores_);
  b_.compute(b_.spread(a_.rescale), rescale, {s_.rows});
  b_.barrier();
  b_.fill(max_, {s_.rows}, [&](const Expr& i) { return new_max.read(i); });
  b_.compute(b_.spread(a_.result.sum), sum_, {s_.rows});
  b_.barrier();
  return rescale;
}

void PlainScorer::drop(const Memory& to) {
  if (to.location.pointer != scores_.location.pointer)
    b_.fill(to, {s_.keys, s_.rows},
            [&](const Expr& j, const Expr& i) { return scores_.read(j, i); });
  b_.when(work_.drops(), [&] { compute_pairs(work_.dropout(ARG(dropout_seed))(scores_), to); });
}

#undef ARG

}  // namespace attnc::compiler::cuda
