#include "compiler/cuda/tile/thread.h"

namespace attnc::tile {
namespace {

SharedAttr layout_of(const SharedTile& shared) {
  return mlir::cast<SharedAttr>(shared.type.getEncoding());
}

}  // namespace

Fragment::Fragment(Value tile)
    : rows_(rows_of(tile) / mlir::cast<MmaAttr>(type_of(tile).getEncoding()).getWarps() / 8),
      columns_(std::max(columns_of(tile) / 4, 1)),
      values_(static_cast<size_t>(rows_) * columns_) {}

Thread::Thread(Builder& b, int warps, Value shared_memory)
    : b_(b),
      warps_(warps),
      shared_memory_(shared_memory),
      index_(intrinsic(b, "nvvm.read.ptx.sreg.tid.x", b.getI32Type())) {}

Thread Thread::afresh() const {
  Thread again = *this;
  again.index_ = assembly(b_, "mov.u32 $0, %tid.x;", "=r", {}, b_.getI32Type());
  return again;
}

Value Thread::digit(Value a, int divisor, int modulus) {
  return b_.createOrFold<arith::RemUIOp>(b_.createOrFold<arith::DivUIOp>(a, constant(b_, divisor)),
                                         constant(b_, modulus));
}

Value Thread::pair(Value low, Value high) {
  Value both = LLVM::PoisonOp::create(b_, mlir::VectorType::get(2, low.getType()));
  both = LLVM::InsertElementOp::create(b_, both, low, constant(b_, 0));
  return LLVM::InsertElementOp::create(b_, both, high, constant(b_, 1)).getResult();
}

Value Thread::row(const Fragment& fragment, int r) {
  const Value first = times(warp(), 8 * fragment.rows());
  return add(add(first, digit(index_, 4, 8)), 8 * r);
}

Value Thread::column(const Fragment& fragment, int c) {
  if (fragment.columns() == 1) return constant(b_, 0);
  return add(times(digit(index_, 1, 4), 2), (c / 2 * 8) + (c % 2));
}

Value Thread::exchange(Value value, int mask) {
  return intrinsic(b_, "nvvm.shfl.sync.bfly.f32", value.getType(),
                   {constant(b_, -1), value, constant(b_, mask), constant(b_, kLanes - 1)});
}

// The swizzle permutes chunks only within a group of `phases`. Whole groups and whole rows are
// therefore an immediate offset, and a tile needs only a few address registers.
Value Thread::address(const SharedTile& tile, int first_row, Value row, int first_chunk,
                      Value chunk) {
  const int phases = layout_of(tile).getPhases();
  const int group_bytes = phases * kChunkBytes;
  const bool panels = layout_of(tile).getPanels();
  const int pitch = panels ? group_bytes : tile.columns() * 2;
  const int group_pitch = panels ? group_bytes * tile.rows() : group_bytes;
  const Value swizzled = b_.createOrFold<arith::XOrIOp>(
      add(chunk, first_chunk % phases), digit(row, layout_of(tile).getPeriod(), phases));
  const Value varying = add(tile.offset, add(times(row, pitch), times(swizzled, kChunkBytes)));
  const auto offset_by = [&](Value base, Value bytes) -> Value {
    return LLVM::GEPOp::create(b_, base.getType(), b_.getI8Type(), base, mlir::ValueRange{bytes},
                               LLVM::GEPNoWrapFlags::inbounds);
  };
  return offset_by(offset_by(shared_memory_, varying),
                   constant(b_, (first_row * pitch) + (first_chunk / phases * group_pitch)));
}

// A group of lanes copies one row, up to 128 bytes at a time, so it locates that row only once.
void Thread::copy_row(const SharedTile& to, const RowLocator& locate, int first_row, Value row) {
  const int lanes = layout_of(to).getPhases();
  const Value own_chunk = digit(index_, 1, lanes);
  const auto [start, exists] = locate(add(row, first_row));
  const Value size =
      arith::SelectOp::create(b_, exists, constant(b_, kChunkBytes), constant(b_, 0));
  const Value skipped = arith::ExtUIOp::create(b_, b_.getI64Type(), times(own_chunk, kChunkBytes));
  for (int chunk = 0; chunk < to.columns() / 8; chunk += lanes) {
    const Value source = add(add(start, skipped),
                             arith::ConstantIntOp::create(b_, int64_t{chunk} * kChunkBytes, 64));
    intrinsic(b_, "nvvm.cp.async.cg.shared.global.16.s", {},
              {address(to, first_row / 8 * 8, add(row, first_row % 8), chunk, own_chunk),
               pointer_to(b_, source), size});
  }
}

void Thread::copy(const SharedTile& to, const RowLocator& locate) {
  const int lanes = layout_of(to).getPhases();
  const int rows_at_once = warps_ * kLanes / lanes;
  const Value own_row = digit(index_, lanes, rows_at_once);
  for (int first = 0; first < to.rows(); first += rows_at_once) {
    when(b_,
         b_.createOrFold<arith::CmpIOp>(arith::CmpIPredicate::ult, own_row,
                                        constant(b_, to.rows() - first)),
         [&] { copy_row(to, locate, first, own_row); });
  }
}

void Thread::copy_in_loop(const SharedTile& to, const RowLocator& locate) {
  const int lanes = layout_of(to).getPhases();
  const int rows_at_once = warps_ * kLanes / lanes;
  const Value own_row = digit(index_, lanes, rows_at_once);
  const std::array bounds = {constant(b_, 0), constant(b_, to.rows()), constant(b_, rows_at_once)};
  auto loop = scf::ForOp::create(b_, bounds[0], bounds[1], bounds[2]);
  const mlir::OpBuilder::InsertionGuard guard(b_);
  b_.setInsertionPointToStart(loop.getBody());
  copy_row(to, locate, 0, add(loop.getInductionVar(), own_row));
}

void Thread::store(const Fragment& fragment, const RowLocator& locate) {
  const mlir::Type element = fragment.at(0, 0).getType();
  const int bytes = static_cast<int>(element.getIntOrFloatBitWidth()) / 8;
  for (int r = 0; r < fragment.rows(); ++r) {
    const auto [start, exists] = locate(row(fragment, r));
    if (fragment.columns() == 1) {
      const Value leads =
          arith::CmpIOp::create(b_, arith::CmpIPredicate::eq, digit(index_, 1, 4), constant(b_, 0));
      when(b_, arith::AndIOp::create(b_, exists, leads),
           [&] { LLVM::StoreOp::create(b_, fragment.at(r, 0), pointer_to(b_, start), bytes); });
      continue;
    }
    when(b_, exists, [&] {
      const Value base = pointer_to(b_, start);
      for (int c = 0; c < fragment.columns(); c += 2) {
        const Value to = LLVM::GEPOp::create(b_, base.getType(), element, base,
                                             mlir::ValueRange{column(fragment, c)});
        LLVM::StoreOp::create(b_, pair(fragment.at(r, c), fragment.at(r, c + 1)), to, 2 * bytes);
      }
    });
  }
}

// Tensor cores take the four 8 x 8 quarters of a left operand in column-major order.
std::array<Value, 4> Thread::left_factor(const Fragment& left, int m, int k) {
  std::array<Value, 4> registers;
  for (int i = 0; i < 4; ++i) {
    const int r = (2 * m) + (i % 2);
    const int c = (4 * k) + (i / 2 * 2);
    registers.at(i) =
        LLVM::BitcastOp::create(b_, b_.getI32Type(), pair(left.at(r, c), left.at(r, c + 1)));
  }
  return registers;
}

}  // namespace attnc::tile
