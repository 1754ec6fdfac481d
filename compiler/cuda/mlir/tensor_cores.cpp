// Attention on tensor cores: dsl::Attention, on tiles that stay in registers.
#include "compiler/cuda/mlir/tile_scorer.h"

namespace attnc::compiler::cuda {
namespace {

#define ARG(member) ATTNC_ATTEND(values_, member)

class TileAttention : TileScorer {
 public:
  TileAttention(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head, dsl::DType type,
                const TileSchedule& schedule, bool drops = false)
      : TileScorer(symbol, spec, head, type, schedule, sizeof(abi::cuda::AttendArgs)),
        drops_(drops) {}

  void ask_for(llvm::StringRef pass) { t_.ask_for(pass); }

  Compiled build(bool keep_stages) {
    const Tile queries = load_rows(work_.q, head_.dim);
    const Tiles empty = {t_.fill(s_.rows, 1, dsl::kLowest),
                         t_.fill(s_.rows, 1, work_.initial_sum(t_.i)),
                         t_.fill(s_.rows, head_.value_dim, 0.0f)};
    // The hardware's tanh is four times as exact as bf16, but f16 and a log-sum-exp need more.
    const Expr may_be_rough = half_.is_bfloat() ? !work_.lse.is_present() : Expr();
    store(walk(
        empty, [&] { return load_keys_and_values(); },
        [&](const Tiles& prior, const Tiles& cache) {
          return fold(prior, adjust({pairs(queries, cache[0])}, may_be_rough)[0], cache[1]);
        }));
    return finish(keep_stages);
  }

 private:
  /// Adds a block of keys to the partial result `prior`, which is (max, sum, values) as in
  /// dsl::Partial.
  Tiles fold(const Tiles& prior, Tile logits, Tile values) {
    const Softmax s = softmax(prior, logits, half_.is_bfloat() ? ARG(real_headroom) : 0.0f);
    const Tile kept = narrow(drops_ ? drop(s.weights) : s.weights);
    // The product adds to its accumulators, which start as the result of an empty one. Adding -0
    // takes no instruction.
    t_.scalars().given(a_.block_values.total, Expr(-0.0f));
    const Tile start =
        compute(a_.result.values, {{a_.prior.values, prior[2]}, {a_.rescale, s.rescale}});
    return {s.max, s.sum, t_.dot(kept, values, start)};
  }

  void store(const Tiles& total) {
    const Expr& i = t_.i;
    const Expr& x = t_.x;
    const Expr& y = t_.y;
    const Tile max = scaled_max(total[0], total[1]);
    t_.when(!work_.takes_part(), {}, [&]() -> Tiles {
      const dsl::Epilogue row = work_.epilogue(i, x, y);
      // The log-sum-exp is stored first to free its registers: dimension 128 has none to spare.
      t_.store(t_.map({max, total[1]}, row.log_sum_exp), work_.row_address(work_.lse, i),
               has_row() && work_.lse.is_present());
      const Tile factor = t_.map({max, total[1]}, row.factor);
      t_.store(
          t_.map({total[2], factor}, Halide::cast(half_, dsl::weighted_mean(x, y, ARG(limit)))),
          work_.row_address(work_.out, i), has_row());
      return {};
    });
    t_.when(work_.takes_part(), {}, [&]() -> Tiles {
      const Expr address = work_.partial_address(i);
      t_.store(total[2], address, has_row());
      t_.store(max, address + (4 * head_.value_dim), has_row());
      t_.store(total[1], address + (4 * (head_.value_dim + 1)), has_row());
      return {};
    });
  }

  // A branch between the exponentials and their product would keep the two from overlapping, so
  // dropout has a kernel of its own.
  bool drops_;
};

}  // namespace

Compiled tile_attention(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                        dsl::DType type, const TileSchedule& schedule, bool keep_stages) {
  return TileAttention(symbol, spec, head, type, schedule).build(keep_stages);
}

Compiled tile_attention(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                        dsl::DType type, const GroupSchedule& schedule, bool keep_stages) {
  TileAttention attention(symbol, spec, head, type, schedule.tiles());
  if (schedule.overlap) attention.ask_for(tile::kOverlap);
  if (schedule.turns && schedule.groups > 1) attention.ask_for(tile::kTurns);
  return attention.build(keep_stages);
}

Compiled tile_dropout(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                      dsl::DType type, bool keep_stages) {
  return TileAttention(symbol, spec, head, type, default_dropout(head), true).build(keep_stages);
}

#undef ARG

}  // namespace attnc::compiler::cuda
