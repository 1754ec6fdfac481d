// The Halide schedule of attention for a GPU.
#include "compiler/cuda/halide/plain_scorer.h"

namespace attnc::compiler::cuda {
namespace {

#define ARG(member) ATTNC_ATTEND(b_.values(), member)

class PlainAttention : PlainScorer {
 public:
  PlainAttention(const dsl::Spec& spec, dsl::HeadShape head)
      : PlainScorer(spec, head, default_plain(head), sizeof(abi::cuda::AttendArgs)) {}

  Compiled build(const Symbol& symbol) {
    b_.when(work_.is_active(), [&] {
      const Expr is_spoilt = find_spoilt_output();
      b_.when(!repairs() || is_spoilt, [&] { attend(); });
    });
    return b_.finish(symbol, s_.rows, s_.keys);
  }

 private:
  Expr find_spoilt_output() {
    const Expr& width = value_dim_.exact;
    return b_.any_of(
        select(repairs(), work_.row_count() * width, 0), [&](const Expr& n, const Expr& wanted) {
          const Expr i = quotient(n, width);
          const Expr address =
              advance(work_.row_address(work_.out, i), n - (i * width), size_of(ARG(type)));
          return is_not_finite(load_widened(ARG(type), spec_.dtypes, address, wanted));
        });
  }

  void attend() {
    stage_queries();
    start_softmax();
    b_.fill(values_, {value_dim_.padded, s_.rows}, [](const Expr&, const Expr&) { return 0.0f; });
    b_.given(a_.prior.values, values_);
    b_.barrier();
    walk([&] {
      score();
      b_.when(repairs(), [&] { note_hidden(); });
      const Memory rescale = softmax();
      drop(scores_);
      b_.given(a_.value, stage_values(false));
      accumulate(a_.result.values, a_.block_values, values_, value_dim_, rescale);
    });
    finish();
  }

  void finish() {
    const auto each_value = [&](const std::function<void(const Expr&, const Expr&)>& body) {
      b_.share(value_dim_.exact, work_.row_count(), body);
    };
    const auto at = [](const auto&... index) { return BlockBuilder::at(index...); };
    const auto epilogue = [&](const Expr& i) {
      return work_.epilogue(i, at(max_, i), at(sum_, i));
    };
    b_.when(!work_.takes_part(), [&] {
      each_value([&](const Expr& x, const Expr& i) {
        b_.store_as(ARG(type), advance(work_.row_address(work_.out, i), x, size_of(ARG(type))),
                    dsl::weighted_mean(at(values_, x, i), epilogue(i).factor, ARG(limit)));
      });
      b_.share(select(work_.lse.is_present(), work_.row_count(), 0), [&](const Expr& i) {
        b_.store(work_.row_address(work_.lse, i), epilogue(i).log_sum_exp);
      });
    });
    b_.when(work_.takes_part(), [&] {
      const auto slot = [&](const Expr& x, const Expr& i) {
        return advance(work_.partial_address(i), x, 4);
      };
      each_value([&](const Expr& x, const Expr& i) { b_.store(slot(x, i), at(values_, x, i)); });
      b_.share(work_.row_count(), [&](const Expr& i) {
        b_.store(slot(value_dim_.exact, i), at(max_, i));
        b_.store(slot(value_dim_.exact + 1, i), at(sum_, i));
      });
    });
  }

  Memory values_ = b_.shared(value_dim_.most, s_.rows);
};

}  // namespace

Compiled plain_attention(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head) {
  return PlainAttention(spec, head).build(symbol);
}

#undef ARG

}  // namespace attnc::compiler::cuda
