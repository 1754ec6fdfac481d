// Attention on tensor cores. The score steps come from dsl::Attention. The two products and the
// online softmax restate its formulas on tiles that stay in registers.
#include <numbers>
#include <tuple>

#include "compiler/cuda/common/work.h"
#include "compiler/cuda/mlir/tile_builder.h"

namespace attnc::compiler::cuda {
namespace {

using dsl::DType;
using Tile = TileBuilder::Tile;
using Tiles = TileBuilder::Tiles;

constexpr float kLog2E = std::numbers::log2e_v<float>;

#define ARG(member) ATTNC_ATTEND(values_, member)

/// This is accurate to 6e-7, and takes a third of the instructions and registers of dsl::tanh_of.
Expr fast_tanh(const Expr& x) {
  const Expr square = x * x;
  const Expr series =
      (square * ((square * ((square * (-17.0f / 315)) + (2.0f / 15))) - (1.0f / 3))) + 1.0f;
  return select(abs(x) < 0.25f, x * series, 1.0f - (2.0f / (fast_exp2(x * (2 * kLog2E)) + 1.0f)));
}

class TileAttention {
 public:
  TileAttention(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head, DType type,
                const TileSchedule& schedule)
      : spec_(spec),
        head_(head),
        half_(type == DType::f16 ? Halide::Float(16) : Halide::BFloat(16)),
        s_(schedule),
        has_boxes_(symbol.instructions.family == Family::sm90),
        params_(values_.read_params(spec.params)),
        work_(values_, s_.rows),
        first_key_(values_.variable()),
        a_(algorithm()),
        t_(symbol, values_, s_.warps, work_.row_count() > 0, has_boxes_ ? 2 : 0) {}

  void ask_for(llvm::StringRef pass) { t_.ask_for(pass); }

  Compiled build(bool keep_stages) {
    const Tile queries =
        t_.load(s_.rows, head_.dim, half_, work_.row_address(work_.q, t_.i), has_row());
    const Tiles empty = {t_.fill(s_.rows, 1, dsl::kLowest),
                         t_.fill(s_.rows, 1, work_.initial_sum(t_.i)),
                         t_.fill(s_.rows, head_.value_dim, 0.0f)};
    const auto [begin, end] = work_.keys(s_.keys);
    finish(t_.loop(first_key_, begin, end, s_.keys, s_.stages, empty, [&](const Tiles& prior) {
      const Tile keys = load_cache(0, work_.k, head_.dim);
      const Tile values = load_cache(1, work_.v, head_.value_dim);
      const auto [perhaps, always] = work_.classify(spec_, params_, first_key_, s_.keys);
      return t_.when(perhaps, prior, [&] {
        const Tile scores = t_.dot(queries, keys, t_.fill(s_.rows, s_.keys, 0.0f), true);
        return fold(prior, adjust(scores, always), values);
      });
    }));
    Compiled kernel = t_.finish(keep_stages);
    kernel.rows = s_.rows;
    kernel.columns = s_.keys;
    return kernel;
  }

 private:
  dsl::Attention algorithm() const {
    dsl::BlockOptions options = work_.options(spec_, params_, first_key_, s_.keys);
    options.tanh = fast_tanh;
    return dsl::Attention(options);
  }

  Expr has_row() const { return t_.i < work_.row_count(); }

  Tile load_cache(int map, const View& tensor, int width) {
    const Expr key = first_key_ + t_.i;
    return t_.load(s_.keys, width, half_, work_.key_address(tensor, key), work_.has_key(key), map,
                   has_boxes_ ? work_.key_box(tensor, first_key_, s_.keys) : std::vector<Expr>());
  }

  /// Each step is behind a branch that the whole block takes or skips, so an unused one is free.
  Tile adjust(Tile scores, const Expr& always_visible) {
    Scalars& scalars = t_.scalars();
    scalars.given(a_.position, func_of([&](const Expr& i) { return work_.position(i); }));
    scalars.given(a_.head, func_of([&](const Expr& i) { return work_.head(i); }));
    scalars.given(a_.slope, func_of([&](const Expr& i) { return work_.slope(i); }));
    scalars.given(a_.band_begin, func_of([&](const Expr& i) { return work_.band_begin(i); }));
    scalars.given(a_.band_end, func_of([&](const Expr& i) { return work_.band_end(i); }));

    // Products of f16 cannot overflow.
    if (half_.is_bfloat()) scores = t_.map({scores}, dsl::at_least(t_.x, dsl::kLowest));
    for (const dsl::Attention::Step& step : a_.steps) {
      const Expr needed = work_.needs(step.kind, first_key_, s_.keys);
      scalars.given(step.before, func_of([&](const Expr&, const Expr&) { return t_.x; }));
      scalars.use_fast_division(step.kind == abi::kSoftcap);
      if (step.kind != abi::kBias) {
        scores = apply(step, scores, step.kind == abi::kMask ? !always_visible : needed);
        continue;
      }
      for (const DType type : {DType::f32, DType::f16, DType::bf16, DType::boolean}) {
        scalars.given(a_.bias, func_of([&](const Expr& j, const Expr& i) {
                        return work_.bias(i, first_key_ + j, {type});
                      }));
        scores = apply(step, scores, needed && ARG(mask_type) == static_cast<int>(type));
      }
    }
    return scores;
  }

  /// The costliest steps take a branch for each panel, or ptxas would interleave all and spill. A
  /// panel without keys can be skipped, since the band hides it.
  Tile apply(const dsl::Attention::Step& step, Tile scores, const Expr& condition) {
    const Expr after = step.after(t_.j, t_.i);
    if (step.kind != abi::kBias && step.kind != abi::kAlibi)
      return t_.when(condition, {scores}, [&]() -> Tiles { return {t_.map({scores}, after)}; })
          .front();
    for (int first = 0; first < s_.keys; first += tile::kPanelColumns) {
      const Expr wanted = first == 0 ? condition : condition && work_.has_key(first_key_ + first);
      scores = t_.when(wanted, {scores}, [&]() -> Tiles {
                   return {t_.map_panel(scores, first / tile::kPanelColumns, after)};
                 }).front();
    }
    return scores;
  }

  /// Adds a block of keys to the partial result `prior`, which is (max, sum, values) as in
  /// dsl::Partial.
  Tiles fold(const Tiles& prior, Tile scores, Tile values) {
    const auto [x, y, z] = std::tie(t_.x, t_.y, t_.z);
    // Subtracting before scaling costs an instruction, but keeps the largest weight exact for any
    // score.
    const Expr power = (x - y) * values_.bind(ARG(temperature) * kLog2E);
    const Expr headroom = values_.bind(Halide::cast<float>(ARG(headroom)));

    // m' = max(m, max_j S).
    const Tile max = t_.map({prior[0], t_.reduce(scores, fast_max(x, y))}, fast_max(x, y));
    // P = exp(S - m'), and a = exp(m - m').
    const Tile weights =
        t_.map({scores, max}, fast_exp2(half_.is_bfloat() ? power - headroom : power));
    const Tile rescale = t_.map({prior[0], max}, fast_exp2(power));
    // l' = a l + sum_j P.
    const Tile sum = t_.map({rescale, prior[1], t_.reduce(weights, x + y)}, (x * y) + z);
    // O' = a O + P V.
    const Tile narrowed = t_.map({weights}, Halide::cast(half_, x));
    return {max, sum, t_.dot(narrowed, values, t_.map({prior[2], rescale}, x * y))};
  }

  void finish(const Tiles& total) {
    const Expr& i = t_.i;
    const Expr& x = t_.x;
    const Expr& y = t_.y;
    const Tile max =
        t_.map({total[0], total[1]}, select(y == 0.0f, dsl::kLowest, x * ARG(temperature)));
    t_.when(ARG(splits) == 1, {}, [&]() -> Tiles {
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
    t_.when(ARG(splits) > 1, {}, [&]() -> Tiles {
      const Expr address = work_.partial_address(values_.block_y(), i);
      t_.store(total[2], address, has_row());
      t_.store(max, address + (4 * head_.value_dim), has_row());
      t_.store(total[1], address + (4 * (head_.value_dim + 1)), has_row());
      return {};
    });
  }

  const dsl::Spec& spec_;
  dsl::HeadShape head_;
  Halide::Type half_;
  TileSchedule s_;
  bool has_boxes_;
  Values values_{sizeof(abi::cuda::AttendArgs)};
  std::vector<dsl::ParamValue> params_;
  Work work_;
  Expr first_key_;
  dsl::Attention a_;
  TileBuilder t_;
};

}  // namespace

Compiled tile_attention(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                        DType type, const TileSchedule& schedule, bool keep_stages) {
  return TileAttention(symbol, spec, head, type, schedule).build(keep_stages);
}

Compiled tile_attention(const Symbol& symbol, const dsl::Spec& spec, dsl::HeadShape head,
                        DType type, const GroupSchedule& schedule, bool keep_stages) {
  TileAttention attention(symbol, spec, head, type, schedule.tiles());
  if (schedule.overlap) attention.ask_for(tile::kOverlap);
  if (schedule.turns && schedule.groups > 1) attention.ask_for(tile::kTurns);
  return attention.build(keep_stages);
}

#undef ARG

}  // namespace attnc::compiler::cuda
