#include "compiler/cuda/tile/sm80/thread.h"

namespace attnc::tile::sm80 {
namespace {

constexpr int kLanes = 32;

SharedAttr layout_of(const SharedTile& shared) {
  return mlir::cast<SharedAttr>(type_of(shared.tile).getEncoding());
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
  again.index_ = LLVM::InlineAsmOp::create(b_, b_.getI32Type(), mlir::ValueRange(),
                                           "mov.u32 $0, %tid.x;", "=r",
                                           /*has_side_effects=*/true, /*is_align_stack=*/false,
                                           LLVM::TailCallKind::None, {}, {})
                     .getRes();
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

void Thread::when(Value condition, llvm::function_ref<void()> body) {
  auto branch = scf::IfOp::create(b_, condition, /*withElseRegion=*/false);
  const mlir::OpBuilder::InsertionGuard guard(b_);
  b_.setInsertionPointToStart(branch.thenBlock());
  body();
}

Value Thread::row(const Fragment& fragment, int r) {
  const Value first = times(digit(index_, kLanes, warps_), 8 * fragment.rows());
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
  const int pitch = columns_of(tile.tile) * 2;
  const Value swizzled = b_.createOrFold<arith::XOrIOp>(
      add(chunk, first_chunk % phases), digit(row, layout_of(tile).getPeriod(), phases));
  const Value varying = add(tile.offset, add(times(row, pitch), times(swizzled, kChunkBytes)));
  const auto offset_by = [&](Value base, Value bytes) -> Value {
    return LLVM::GEPOp::create(b_, base.getType(), b_.getI8Type(), base, mlir::ValueRange{bytes},
                               LLVM::GEPNoWrapFlags::inbounds);
  };
  return offset_by(
      offset_by(shared_memory_, varying),
      constant(b_, (first_row * pitch) + (first_chunk / phases * phases * kChunkBytes)));
}

// A group of lanes copies one row, up to 128 bytes at a time, so it locates that row only once.
void Thread::copy(const SharedTile& to, const RowLocator& locate) {
  const int lanes = layout_of(to).getPhases();
  const int rows_at_once = warps_ * kLanes / lanes;
  const Value own_row = digit(index_, lanes, rows_at_once);
  const Value own_chunk = digit(index_, 1, lanes);
  const auto copy_row = [&](int first_row) {
    const auto [start, exists] = locate(add(own_row, first_row));
    const Value size =
        arith::SelectOp::create(b_, exists, constant(b_, kChunkBytes), constant(b_, 0));
    const Value skipped =
        arith::ExtUIOp::create(b_, b_.getI64Type(), times(own_chunk, kChunkBytes));
    for (int chunk = 0; chunk < columns_of(to.tile) / 8; chunk += lanes) {
      const Value source = add(add(start, skipped),
                               arith::ConstantIntOp::create(b_, int64_t{chunk} * kChunkBytes, 64));
      intrinsic(b_, "nvvm.cp.async.cg.shared.global.16.s", {},
                {address(to, first_row / 8 * 8, add(own_row, first_row % 8), chunk, own_chunk),
                 pointer_to(b_, source), size});
    }
  };
  for (int first = 0; first < rows_of(to.tile); first += rows_at_once) {
    when(b_.createOrFold<arith::CmpIOp>(arith::CmpIPredicate::ult, own_row,
                                        constant(b_, rows_of(to.tile) - first)),
         [&] { copy_row(first); });
  }
}

void Thread::store(const Fragment& fragment, const RowLocator& locate) {
  const mlir::Type element = fragment.at(0, 0).getType();
  const int bytes = static_cast<int>(element.getIntOrFloatBitWidth()) / 8;
  for (int r = 0; r < fragment.rows(); ++r) {
    const auto [start, exists] = locate(row(fragment, r));
    if (fragment.columns() == 1) {
      const Value leads =
          arith::CmpIOp::create(b_, arith::CmpIPredicate::eq, digit(index_, 1, 4), constant(b_, 0));
      when(arith::AndIOp::create(b_, exists, leads),
           [&] { LLVM::StoreOp::create(b_, fragment.at(r, 0), pointer_to(b_, start), bytes); });
      continue;
    }
    when(exists, [&] {
      const Value base = pointer_to(b_, start);
      for (int c = 0; c < fragment.columns(); c += 2) {
        const Value to = LLVM::GEPOp::create(b_, base.getType(), element, base,
                                             mlir::ValueRange{column(fragment, c)});
        LLVM::StoreOp::create(b_, pair(fragment.at(r, c), fragment.at(r, c + 1)), to, 2 * bytes);
      }
    });
  }
}

// Each group of eight lanes supplies the row addresses of one 8 x 8 matrix. Every lane receives two
// elements from each of the four matrices.
Thread::Registers Thread::load_matrices(Value address, bool transposed) {
  const auto type = LLVM::LLVMStructType::getLiteral(
      b_.getContext(), llvm::SmallVector<mlir::Type>(4, b_.getI32Type()));
  const Value all = intrinsic(
      b_, llvm::Twine("nvvm.ldmatrix.sync.aligned.m8n8.x4") + (transposed ? ".trans.b16" : ".b16"),
      type, address);
  Registers registers;
  for (int i = 0; i < 4; ++i) registers.at(i) = LLVM::ExtractValueOp::create(b_, all, i);
  return registers;
}

// `mma.sync` takes the four 8 x 8 quarters of its left operand in column-major order.
Thread::Registers Thread::left_factor(const Fragment& left, const Fragment& /*sum*/, int m, int k) {
  Registers registers;
  for (int i = 0; i < 4; ++i) {
    const int r = (2 * m) + (i % 2);
    const int c = (4 * k) + (i / 2 * 2);
    registers.at(i) =
        LLVM::BitcastOp::create(b_, b_.getI32Type(), pair(left.at(r, c), left.at(r, c + 1)));
  }
  return registers;
}

Thread::Registers Thread::left_factor(const SharedTile& left, const Fragment& sum, int m, int k) {
  const Value row = add(times(digit(index_, kLanes, warps_), 8 * sum.rows()), digit(index_, 1, 16));
  return load_matrices(address(left, 16 * m, row, 2 * k, digit(index_, 16, 2)), false);
}

// Loads 16 steps of the reduction for eight columns, and then for the next eight. `mma.sync` wants
// the reduction's axis contiguous, so `ldmatrix` transposes an operand that is not stored
// transposed.
Thread::Registers Thread::right_factor(const SharedTile& right, bool transposed, int n, int k) {
  if (!transposed) {
    return load_matrices(address(right, 16 * k, digit(index_, 1, 16), 2 * n, digit(index_, 16, 2)),
                         true);
  }
  const Value row = add(digit(index_, 1, 8), times(digit(index_, 16, 2), 8));
  return load_matrices(address(right, 16 * n, row, 2 * k, digit(index_, 8, 2)), false);
}

void Thread::mma(Fragment& sum, int m, int n, const Registers& left, mlir::ValueRange right,
                 bool half) {
  llvm::SmallVector<Value> operands(left.begin(), left.end());
  llvm::append_range(operands, right);
  for (Value& operand : operands) {
    if (half)
      operand = LLVM::BitcastOp::create(b_, mlir::VectorType::get(2, b_.getF16Type()), operand);
  }
  const auto element = [&](int i) -> Value& {
    return sum.at((2 * m) + (i / 2), (2 * n) + (i % 2));
  };
  for (int i = 0; i < 4; ++i) operands.push_back(element(i));
  const auto type = LLVM::LLVMStructType::getLiteral(
      b_.getContext(), llvm::SmallVector<mlir::Type>(4, b_.getF32Type()));
  const Value all = intrinsic(
      b_, llvm::Twine("nvvm.mma.m16n8k16.row.col.") + (half ? "f32.f32" : "bf16"), type, operands);
  for (int i = 0; i < 4; ++i) element(i) = LLVM::ExtractValueOp::create(b_, all, i);
}

template <class Left>
void Thread::multiply(Fragment& sum, const Left& left, const SharedTile& right, bool transposed) {
  const bool half = type_of(right.tile).getElementType().isF16();
  const int depth = transposed ? columns_of(right.tile) : rows_of(right.tile);
  for (int k = 0; k < depth / 16; ++k) {
    llvm::SmallVector<Registers> lefts;
    for (int m = 0; m < sum.rows() / 2; ++m) lefts.push_back(left_factor(left, sum, m, k));
    for (int n = 0; n < sum.columns() / 4; ++n) {
      const Registers rights = right_factor(right, transposed, n, k);
      for (int m = 0; m < sum.rows() / 2; ++m) {
        mma(sum, m, 2 * n, lefts[m], {rights[0], rights[1]}, half);
        mma(sum, m, (2 * n) + 1, lefts[m], {rights[2], rights[3]}, half);
      }
    }
  }
}

template void Thread::multiply(Fragment&, const Fragment&, const SharedTile&, bool);
template void Thread::multiply(Fragment&, const SharedTile&, const SharedTile&, bool);

}  // namespace attnc::tile::sm80
