// The Halide schedule of the backward pass for a GPU. Its kernels divide the work as those on
// tensor cores do. It alone also sums the gradients of a mask and of a spec's params.
#include "compiler/cuda/common/gradient_work.h"
#include "compiler/cuda/halide/cells.h"
#include "compiler/cuda/halide/plain_scorer.h"

namespace attnc::compiler::cuda {
namespace {

using abi::cuda::GradientArgs;

#define ARG(member) ATTNC_GRADIENT(b_.values(), member)

class PlainGradient : PlainScorer {
 public:
  PlainGradient(const dsl::Spec& spec, dsl::HeadShape head, Pass pass)
      : PlainScorer(spec, head, default_plain_gradient(head), sizeof(GradientArgs),
                    keeps_rows(pass) ? Keeps::rows : Keeps::keys),
        pass_(pass) {
    b_.given(g_.kept_weights, kept_);
  }

  Compiled build(const Symbol& symbol) {
    const Expr is_spoilt = load(Halide::Int(32), ARG(spoilt), repairs()) != 0;
    b_.when(work_.is_active() && (!repairs() || is_spoilt), [&] {
      if (pass_ == Pass::rows) {
        d_rows();
      } else if (pass_ == Pass::queries) {
        d_queries();
      } else {
        d_keys();
      }
    });
    return b_.finish(symbol, s_.rows, s_.keys);
  }

 private:
  void stage_queries_and_d_out() {
    b_.given(g_.query, stage_queries());
    b_.given(g_.d_output, stage_rows(gradients_.d_out, value_dim_));
  }

  void stage_records() {
    for (const auto& [input, field] : GradientWork::inputs_of(g_)) {
      const Memory table = b_.shared(s_.rows);
      b_.fill(table, {s_.rows}, [&](const Expr& i) { return gradients_.read(field, i); });
      b_.given(input, table);
    }
  }

  /// Takes the weights in `scores_` to dS.
  void find_d_logits() {
    drop(kept_);
    b_.given(g_.value, stage_values(true));
    const Func seen;
    seen(g_.j, g_.i) =
        Halide::strict_float(select(hidden_.read(g_.j, g_.i) != 0, 0.0f, g_.d_logits(g_.j, g_.i)));
    multiply(seen, g_.d_kept, d_logits_, all_keys(), s_.rows);
    b_.given(g_.d_logits, d_logits_);
  }

  void d_rows() {
    const dsl::RunningDelta delta(s_.keys);
    const Memory total = b_.shared(s_.rows);
    const auto zero = [](const Expr&) { return 0.0f; };
    stage_queries_and_d_out();
    start_softmax();
    b_.fill(total, {s_.rows}, zero);
    b_.given(g_.weights, scores_);
    b_.given(g_.delta, func_of(zero));
    b_.given(delta.terms, d_logits_);
    b_.given(delta.prior, total);
    b_.barrier();
    walk([&] {
      score();
      note_hidden();
      b_.given(delta.rescale, softmax());
      find_d_logits();
      b_.compute(b_.spread(delta.result), total, {s_.rows});
    });
    b_.share(work_.row_count(), [&](const Expr& i) {
      const auto own = [&](const Memory& memory) { return BlockBuilder::at(memory, i); };
      b_.store(gradients_.address_of(GradientWork::kPeak, i), own(max_));
      for (const auto& [field, value] : gradients_.record(i, own(max_), own(sum_), own(total)))
        b_.store(gradients_.address_of(field, i), value);
    });
  }

  void recompute_tile() {
    const Memory derivative = b_.shared(s_.keys, s_.rows);
    fill_pairs(derivative, 1.0f);
    score([&](const dsl::Attention::Step& step) {
      if (step.kind == abi::kScore) fill_pairs(spec_inputs_, step.before(a_.j, a_.i));
      if (step.derivative.defined())
        fill_pairs(derivative, derivative.read(a_.j, a_.i) * step.derivative);
    });
    note_hidden();
    b_.given(g_.logits, func_of([&](const Expr& j, const Expr& i) {
               return gradients_.logit_of_real_row(scores_.read(j, i), i);
             }));
    b_.given(g_.derivative, derivative);
    compute_pairs(g_.weights, scores_);
    find_d_logits();
  }

  /// `value` is an expression in the algorithm's (j, i).
  void fill_pairs(const Memory& to, const Expr& value) {
    const Func f;
    f(a_.j, a_.i) = value;
    compute_pairs(f, to);
  }

  void find_d_scores() {
    compute_pairs(g_.d_scores, d_logits_);
    b_.barrier();
  }

  Memory start_sum(const dsl::Gradient::Sum& sum, const Width& width, int rows, const Func& first) {
    const Memory total = b_.shared(width.most, rows);
    b_.fill(total, {width.padded, rows}, [&](const Expr&, const Expr& i) { return first(i); });
    b_.given(sum.prior, total);
    return total;
  }

  void d_queries() {
    stage_queries_and_d_out();
    stage_records();
    const Memory total = start_sum(g_.d_query, dim_, s_.rows,
                                   func_of([&](const Expr& i) { return work_.initial_sum(i); }));
    b_.barrier();
    walk([&] {
      recompute_tile();
      sum_terms();
      b_.when(gradients_.d_q.is_present(), [&] {
        find_d_scores();
        b_.given(g_.key, stage_keys(false));
        accumulate(g_.d_query.result, g_.d_query.tile, total, dim_);
      });
    });
    const Expr type = ARG(attend.type);
    b_.share(dim_.exact, select(gradients_.d_q.is_present(), work_.row_count(), 0),
             [&](const Expr& x, const Expr& i) {
               b_.store_as(type, advance(work_.row_address(gradients_.d_q, i), x, size_of(type)),
                           BlockBuilder::at(total, x, i) * ARG(attend.query_factor));
             });
  }

  /// Adds the tile's terms to the cells of whichever summand is wanted.
  void sum_terms() {
    const View cells = ATTNC_VIEW(b_.values(), GradientArgs, cells);
    const Terms terms = {b_.shared(s_.keys, s_.rows), b_.shared(s_.keys, s_.rows, Halide::UInt(64)),
                         s_.keys, s_.rows};
    const auto add = [&](int summand, const Expr& value, const Expr& cell) {
      b_.when(ARG(summand) == summand, [&] {
        fill_pairs(terms.values, value);
        fill_pairs(terms.cells, cell);
        add_to_cells(b_, terms, ARG(is_adding) != 0, ARG(precision));
      });
    };
    const Expr d_logit = d_logits_.read(a_.j, a_.i);
    add(GradientArgs::kMask, d_logit,
        work_.pair_address(cells, ARG(cell_stride), a_.i, work_.first_key() + a_.j));
    b_.given(a_.spec_input, spec_inputs_);
    for (const dsl::Site site : dsl::sites_of(spec_.score)) {
      const auto [derivative, offset] = a_.sensitivity(options_, site);
      add(site.param, dsl::chain(d_logit, derivative),
          advance(cells.data, offset, int{sizeof(abi::cuda::Cell)}));
    }
  }

  void d_keys() {
    const Func zero = func_of([](const Expr&) { return 0.0f; });
    const Memory d_keys = start_sum(g_.d_key, dim_, s_.keys, zero);
    const Memory d_values = start_sum(g_.d_value, value_dim_, s_.keys, zero);
    b_.barrier();
    walk([&] {
      stage_queries_and_d_out();
      stage_records();
      recompute_tile();
      find_d_scores();
      accumulate(g_.d_value.result, g_.d_value.tile, d_values, value_dim_);
      accumulate(g_.d_key.result, g_.d_key.tile, d_keys, dim_);
    });
    const Expr type = ARG(attend.cache_type);
    const auto store = [&](const Memory& total, const Width& width, const View& to) {
      b_.share(width.exact, s_.keys, [&](const Expr& x, const Expr& j) {
        const Expr key = work_.first_key() + j;
        b_.when(to.is_present() && work_.has_key(key), [&] {
          b_.store_as(type, advance(work_.key_address(to, key), x, size_of(type)),
                      BlockBuilder::at(total, x, j));
        });
      });
    };
    store(d_keys, dim_, gradients_.d_k);
    store(d_values, value_dim_, gradients_.d_v);
  }

  Pass pass_;
  GradientWork gradients_{b_.values(), work_};
  dsl::Gradient g_{{.rows = s_.rows, .keys = s_.keys, .value_dim = value_dim_.padded}};
  Memory kept_ = b_.shared(s_.keys, s_.rows);
  Memory d_logits_ = b_.shared(s_.keys, s_.rows);
  Memory spec_inputs_ = b_.shared(s_.keys, s_.rows);
};

#undef ARG

}  // namespace

Compiled plain_gradient(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                        Pass pass) {
  return PlainGradient(spec, head, pass).build(symbol);
}

// A block takes one head.
Compiled d_sinks(const Symbol& symbol) {
  constexpr int kThreads = 256;
  BlockBuilder b(sizeof(GradientArgs), kThreads);
  const View records = ATTNC_VIEW(b.values(), GradientArgs, records);
  const Expr head = b.values().block_x();
  const Expr group = ATTNC_ATTEND(b.values(), group);
  const Expr length = ATTNC_ATTEND(b.values(), q_length);
  const Expr batch = ATTNC_ATTEND(b.values(), batch);
  const Expr kv_head = quotient(head, group);
  const Expr total = b.sum_over(batch * length, [&](const Expr& n, const Expr& wanted) {
    const Expr sequence = quotient(n, length);
    const Expr row = ((n - (sequence * length) - kv_head) * group) + head;
    return load(Halide::Float(32), records.at(sequence, kv_head, row) + int{GradientWork::kSink},
                wanted);
  });
  b.share(1, [&](const Expr&) {
    b.store(advance(ATTNC_GRADIENT(b.values(), d_sinks), head, 4), total);
  });
  return b.finish(symbol);
}

}  // namespace attnc::compiler::cuda
