// The kernels between a layer's products and its attention, which work token by token.
#include <numbers>

#include "compiler/cuda/halide/lists.h"
#include "dsl/algorithm/layer.h"

namespace attnc::compiler::cuda {
namespace {

using abi::cuda::Held;
using abi::cuda::PlaceArgs;
using abi::cuda::Token;
using Halide::cast;

constexpr int kTokenThreads = 256;

template <class Record>
Expr member_of(const Expr& records, const Expr& n, size_t offset) {
  return advance(records, n, int{sizeof(Record)}) + static_cast<int>(offset);
}

#define ARG(member) ATTNC_FIELD(b_.values(), PlaceArgs, member)
#define PART(member) \
  own(Halide::type_of<decltype(PlaceArgs::Part{}.member)>(), offsetof(PlaceArgs::Part, member))

/// A block takes one token, and some heads of one part.
class Placer {
 public:
  Compiled build(const Symbol& symbol) {
    b_.when(count_ > 0 && (PART(in_cache) == 0 || token(offsetof(Token, sequence)) >= 0), [&] {
      b_.fill(heads_, {dim_, count_}, [&](const Expr& x, const Expr& h) {
        const Expr row = advance(PART(from), b_.values().block_x(), ARG(from_row));
        return load(Halide::Float(32), advance(row, ((first_ + h) * dim_) + x, 4));
      });
      b_.barrier();
      b_.when(is_set(PART(gains)), [&] { normalise(); });
      b_.when(PART(rotates) != 0, [&] { rotate(); });
      b_.when(PART(type) == int{abi::kI8}, [&] { quantise(); });
      b_.when(PART(type) != int{abi::kI8}, [&] {
        b_.share(dim_, count_, [&](const Expr& x, const Expr& h) {
          b_.store_as(PART(type), element(x, h), BlockBuilder::at(heads_, x, h));
        });
      });
    });
    return b_.finish(symbol, 1, kHeads);
  }

 private:
  static constexpr int kHeads = 8, kParts = 3;

  /// Reads a field of the block's part.
  Expr own(Halide::Type type, size_t offset) {
    const auto of = [&](int p) {
      return b_.values().field(type, (p * sizeof(PlaceArgs::Part)) + offset);
    };
    const Expr part = b_.values().block_y() % kParts;
    return b_.values().bind(select(part == 0, of(0), part == 1, of(1), of(2)));
  }

  Expr token(size_t offset) {
    const Expr address = member_of<Token>(ARG(tokens), b_.values().block_x(), offset);
    return b_.values().bind(load(Halide::Int(32), address, is_set(ARG(tokens))));
  }

  Expr row_in(size_t view, const Expr& h) {
    const auto word = [&](size_t n) { return own(Halide::UInt(64), view + (8 * n)); };
    const Expr cached = PART(in_cache) != 0;
    return View{word(0), word(1), word(2), word(3)}.at(
        select(cached, token(offsetof(Token, sequence)), 0), first_ + h,
        select(cached, token(offsetof(Token, index)) & ARG(index_mask), b_.values().block_x()));
  }

  Expr element(const Expr& x, const Expr& h) {
    return advance(row_in(offsetof(PlaceArgs::Part, to), h), x, size_of(PART(type)));
  }

  void normalise() {
    const dsl::Normalisation norm(dim_, dim_, ARG(epsilon));
    b_.given(norm.input, heads_);
    b_.given(norm.gain, func_of([&](const Expr& x) {
               return load(Halide::Float(32), advance(PART(gains), x, 4));
             }));
    b_.compute(b_.spread(norm.factor), b_.shared(kHeads), {count_});
    b_.barrier();
    b_.compute(b_.spread(norm.result), heads_, {dim_, count_});
    b_.barrier();
  }

  // A product of integers wraps at whole turns, so the angle is exact at any position.
  void rotate() {
    const Expr pairs = ARG(pairs);
    const dsl::Rotation rotation;
    const auto tabulate = [&](const Func& input, Expr (*function)(const Expr&)) {
      const Memory table = b_.shared(dsl::kMaxHeadDim / 2);
      b_.fill(table, {pairs}, [&](const Expr& p) {
        const Expr row = token(offsetof(Token, is_long)) * pairs;
        const Expr turns = load(Halide::UInt(64), advance(ARG(turns), row + p, 8)) *
                           cast<uint64_t>(cast<int64_t>(token(offsetof(Token, position))));
        const Expr fraction = Halide::reinterpret<int32_t>(cast<uint32_t>(turns >> 32));
        return function(cast<float>(fraction) * (std::numbers::pi_v<float> * 0x1p-31f)) *
               ARG(magnitude);
      });
      b_.given(input, func_of([&](const Expr& p, const Expr&) { return table.read(p); }));
    };
    tabulate(rotation.cos, dsl::cos_of);
    tabulate(rotation.sin, dsl::sin_of);
    b_.barrier();

    const Expr interleaved = ARG(interleaved) != 0;
    const auto read = [&](int side) {
      return func_of([&](const Expr& p, const Expr& h) {
        return heads_.read(
            clamp(select(interleaved, (2 * p) + side, p + (side * pairs)), 0, dim_ - 1), h);
      });
    };
    b_.given(rotation.first, read(0));
    b_.given(rotation.second, read(1));
    const Memory firsts = b_.shared(dsl::kMaxHeadDim / 2, kHeads);
    const Memory seconds = b_.shared(dsl::kMaxHeadDim / 2, kHeads);
    b_.compute(b_.spread(rotation.new_first), firsts, {pairs, count_});
    b_.compute(b_.spread(rotation.new_second), seconds, {pairs, count_});
    b_.barrier();
    b_.fill(heads_, {2 * pairs, count_}, [&](const Expr& x, const Expr& h) {
      const Expr p = select(interleaved, x / 2, x % pairs);
      return select(select(interleaved, x % 2 == 0, x < pairs), firsts.read(p, h),
                    seconds.read(p, h));
    });
    b_.barrier();
  }

  void quantise() {
    const Memory scales = b_.shared(kHeads);
    b_.compute(b_.spread(dsl::RowScale(heads_, dim_).scale), scales, {count_});
    b_.barrier();
    b_.compute(b_.spread(dsl::normalize({.sum = scales, .values = heads_}, dsl::kInfinity)), heads_,
               {dim_, count_});
    b_.barrier();
    b_.share(dim_, count_, [&](const Expr& x, const Expr& h) {
      b_.store(element(x, h), dsl::narrow(BlockBuilder::at(heads_, x, h), dsl::DType::i8));
    });
    b_.share(count_, [&](const Expr& h) {
      b_.store(row_in(offsetof(PlaceArgs::Part, scales), h), BlockBuilder::at(scales, h));
    });
  }

  BlockBuilder b_{sizeof(PlaceArgs), kTokenThreads};
  Expr dim_ = ARG(dim);
  Expr first_ = b_.values().bind(b_.values().block_y() / kParts * kHeads);
  Expr count_ = b_.values().bind(min(PART(heads) - first_, kHeads));
  Memory heads_ = b_.shared(dsl::kMaxHeadDim, kHeads);
};

#undef PART
#undef ARG

}  // namespace

Compiled place(const Symbol& symbol) { return Placer().build(symbol); }

#define ARG(member) ATTNC_FIELD(b.values(), AppendArgs, member)

// The lengths live on the device, so that each replay of a graph takes the next step.
Compiled append(const Symbol& symbol) {
  BlockBuilder b(sizeof(abi::cuda::AppendArgs), kTokenThreads);
  const Expr sequence = b.values().block_x();
  const List starts{ARG(starts)};
  const List positions{ARG(positions)};
  const Expr has_cache = is_set(ARG(held));
  const auto held = [&](size_t offset) { return member_of<Held>(ARG(held), sequence, offset); };
  // Every thread reads these before the barriers, after which one thread replaces them.
  const Expr had = b.let(load(Halide::Int(32), held(offsetof(Held, length)), has_cache));
  const Expr dropped = b.let(load(Halide::Int(32), held(offsetof(Held, dropped)), has_cache));
  const Expr was_long = b.let(load(Halide::Int(32), held(offsetof(Held, is_long)), has_cache));
  const Expr before = select(ARG(replaces) != 0, 0, had);

  const Expr broken = starts.is_broken(b, ARG(batch), ARG(length), dsl::always());
  const auto start = [&](const Expr& n) {
    return select(starts.given(), starts.start_at(n, broken, ARG(length)), n * ARG(length));
  };
  const Expr first = b.let(start(sequence));
  const Expr count = b.let(start(sequence + 1) - first);
  const Expr total = before + count;
  const Expr kept = select(ARG(window) < 0, before, min(before, ARG(window)));
  const Expr has_late_position =
      b.any_of(select(positions.given(), count, 0), [&](const Expr& n, const Expr& wanted) {
        return positions.at(first + n, wanted) >= ARG(usual_positions);
      });
  const Expr reaches = select(positions.given(), has_late_position, total > ARG(usual_positions));
  const Expr is_long = b.let(select(count == 0, was_long, cast<int32_t>(reaches)));
  const Expr fits = !broken && kept + count <= ARG(capacity) && total <= ARG(most) &&
                    total >= ARG(least) && (before == 0 || is_long == was_long);
  b.share(count, [&](const Expr& n) {
    const auto set = [&](size_t offset, const Expr& value) {
      b.store(member_of<Token>(ARG(tokens), first + n, offset), value);
    };
    set(offsetof(Token, sequence), select(fits, sequence, -1));
    set(offsetof(Token, index), before + n);
    set(offsetof(Token, position), select(positions.given(), positions.at(first + n), before + n));
    set(offsetof(Token, is_long), is_long);
  });
  b.share(select(has_cache, 1, 0), [&](const Expr&) {
    b.store(advance(ARG(kv_lengths), sequence, 4), select(fits, total, -1));
    b.when(fits, [&] {
      b.store(held(offsetof(Held, length)), total);
      b.store(held(offsetof(Held, dropped)), max(dropped, total - ARG(capacity)));
      b.store(held(offsetof(Held, is_long)), is_long);
    });
  });
  return b.finish(symbol);
}

#undef ARG
#define ARG(member) ATTNC_FIELD(b.values(), GateArgs, member)

// A block takes one token.
Compiled gate(const Symbol& symbol) {
  BlockBuilder b(sizeof(abi::cuda::GateArgs), kTokenThreads);
  const auto element = [&](const Expr& matrix, const Expr& x, const Expr& size) {
    return advance(advance(matrix, b.values().block_x(), cast<int64_t>(ARG(width)) * size), x,
                   size);
  };
  b.share(ARG(width), [&](const Expr& x) {
    const Expr address = element(ARG(outputs), x, size_of(ARG(type)));
    const Expr has_gates = is_set(ARG(gates));
    const Expr has_logits = is_set(ARG(logits));
    const Expr of_head =
        load(Halide::Float(32), advance(ARG(gates), quotient(x, ARG(dim)), 4), has_gates);
    const Expr output =
        load_widened(ARG(type), kFloats, address) * select(has_gates, of_head, 1.0f);
    const Expr logit = load(Halide::Float(32), element(ARG(logits), x, 4), has_logits);
    b.store_as(ARG(type), address, select(has_logits, dsl::gated(output, logit), output));
  });
  return b.finish(symbol);
}

#undef ARG

}  // namespace attnc::compiler::cuda
