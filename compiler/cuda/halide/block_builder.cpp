#include "compiler/cuda/halide/block_builder.h"

#include <ranges>
#include <sstream>
#include <utility>

#include "compiler/cuda/halide/device_code.h"
#include "dsl/scalar/storage.h"

namespace attnc::compiler::cuda {
namespace {

namespace ir = Halide::Internal;
using Halide::TailStrategy;
using Halide::Var;

constexpr int kAlignment = 16;

/// The stride is an odd multiple of four words, so consecutive rows start in different banks.
int stride_for(int columns) { return ((columns + 3) / 4 | 1) * 4; }

struct ThreadLoopFinder : ir::IRVisitor {
  using IRVisitor::visit;
  void visit(const ir::For* op) override {
    found = found || op->name.ends_with(std::string(".") + kThread);
    IRVisitor::visit(op);
  }

  bool found = false;
};

ir::Stmt serial_loop(const std::string& name, const Expr& extent, const ir::Stmt& body) {
  return ir::For::make(name, 0, extent, ir::ForType::Serial, Halide::Partition::Never,
                       Halide::DeviceAPI::None, body);
}

}  // namespace

BlockBuilder::BlockBuilder(size_t argument_bytes, int threads)
    : threads_(threads), values_(argument_bytes), cutter_(bare_target("x86-64-linux")) {}

Memory BlockBuilder::place(int offset, int count, std::vector<Expr> strides, Halide::Type type) {
  const int end = offset + (count * type.bytes());
  shared_bytes_ = std::max(shared_bytes_, (end + kAlignment - 1) / kAlignment * kAlignment);
  const std::string name = ir::unique_name("tile");
  offsets_[name] = offset;
  return cutter_.declare(type, std::move(strides), {name});
}

Memory BlockBuilder::shared(int columns, int rows, Halide::Type type) {
  return place(shared_bytes_, stride_for(columns) * rows, {stride_for(columns)}, type);
}

Memory BlockBuilder::shared(int count, Halide::Type type) {
  return place(shared_bytes_, count, {}, type);
}

Memory BlockBuilder::shared_with(const Memory& other, int columns, int rows) {
  return place(offsets_.at(other.location.pointer), stride_for(columns) * rows,
               {stride_for(columns)}, other.read.type());
}

Expr BlockBuilder::at(const Memory& memory, const Expr& column, const Expr& row) {
  return compiler::load(memory.read.type(), memory.location.pointer,
                        memory.strides.empty() ? column : column + (row * memory.strides[0]));
}

Func BlockBuilder::deal(Func f, const Var& tiles) const {
  return f.split(tiles, Var("turn"), Var(kThread), threads_, TailStrategy::GuardWithIf)
      .never_partition_all();
}

Func BlockBuilder::spread(Func f, int columns, int rows) const {
  const Var x = f.args().front();
  const Var i = f.args().back();
  if (f.dimensions() == 1) return deal(f, x);
  const Var across("across");
  const Var down("down");
  const Var tiles("tiles");
  f.tile(x, i, across, down, x, i, columns, rows, TailStrategy::RoundUp).unroll(x).unroll(i);
  return deal(f.fuse(across, down, tiles), tiles);
}

Func BlockBuilder::spread_down(Func f) const {
  const Var x = f.args().front();
  const Var i = f.args().back();
  const Var elements("elements");
  return deal(f.reorder(i, x).fuse(i, x, elements), elements);
}

// The reduction is unrolled by four, so that both operands are read 16 bytes at a time.
Func BlockBuilder::spread_product(const Func& f, dsl::Reduction sum, int columns, int rows) const {
  const Var x = sum.total.args()[0];
  const Var i = sum.total.args()[1];
  const Halide::RVar step("step");
  const Halide::RVar four("four");
  sum.total.compute_at(spread(f, columns, rows), Var(kThread))
      .store_in(Halide::MemoryType::Stack)
      .bound_extent(x, columns)
      .bound_extent(i, rows)
      .unroll(x)
      .unroll(i);
  sum.total.update()
      .split(sum.r.x, step, four, 4)
      .reorder(x, i, four, step)
      .unroll(x)
      .unroll(i)
      .unroll(four);
  return f;
}

void BlockBuilder::compute(const Func& f, const Memory& destination,
                           const std::vector<Expr>& extents) {
  Region region;
  for (const Expr& extent : extents) region.emplace_back(0, extent);
  const ir::Stmt stage =
      cutter_.relocated(cutter_.cut(f, destination, region, values_.variables()));
  // Halide removes the loop over threads where only one has work, and then all would do that work.
  ThreadLoopFinder finder;
  stage.accept(&finder);
  body_.push_back(finder.found ? stage : ir::IfThenElse::make(thread_index() == 0, stage));
}

// The statement has no body until `joined` gives it those that follow.
Expr BlockBuilder::let(const Expr& value) {
  Expr named = values_.variable(value.type());
  body_.push_back(ir::LetStmt::make(name_of(named), value, no_body_));
  return named;
}

ir::Stmt BlockBuilder::joined(const std::vector<ir::Stmt>& statements) const {
  ir::Stmt rest = ir::Evaluate::make(0);
  for (const ir::Stmt& each : std::views::reverse(statements)) {
    const auto* const let = each.as<ir::LetStmt>();
    rest = let && let->body.same_as(no_body_) ? ir::LetStmt::make(let->name, let->value, rest)
                                              : ir::Block::make(each, rest);
  }
  return rest;
}

void BlockBuilder::barrier() {
  body_.push_back(
      ir::Evaluate::make(ir::Call::make(Halide::Int(32), ir::Call::gpu_thread_barrier,
                                        {int{ir::CodeGen_GPU_Dev::Shared}}, ir::Call::Intrinsic)));
}

void BlockBuilder::store(const Expr& address, const Expr& value) {
  const std::string pointer = ir::unique_name('p');
  body_.push_back(ir::LetStmt::make(pointer, Halide::reinterpret(Halide::Handle(), address),
                                    ir::Store::make(pointer, value, 0, {}, ir::const_true(), {})));
}

void BlockBuilder::store_as(const Expr& type, const Expr& address, const Expr& value) {
  const Expr named = let(value);
  for (const dsl::DType each : kFloats)
    when(type == static_cast<int>(each), [&] { store(address, dsl::narrow(named, each)); });
}

void BlockBuilder::update(const Expr& address, const Expr& value,
                          const std::function<Expr(const Expr&, const Expr&)>& join) {
  const std::string pointer = ir::unique_name('p');
  const Expr both = join(compiler::load(value.type(), pointer, 0), let(value));
  const ir::Stmt atomic =
      ir::Atomic::make(pointer, "", ir::Store::make(pointer, both, 0, {}, ir::const_true(), {}));
  body_.push_back(
      ir::LetStmt::make(pointer, Halide::reinterpret(Halide::Handle(), address), atomic));
}

ir::Stmt BlockBuilder::record(const std::function<void()>& body) {
  std::vector<ir::Stmt> outer = std::exchange(body_, {});
  body();
  return joined(std::exchange(body_, std::move(outer)));
}

void BlockBuilder::when(const Expr& condition, const std::function<void()>& body) {
  const ir::Stmt then = record(body);
  body_.push_back(ir::IfThenElse::make(condition, then));
}

void BlockBuilder::loop(const Expr& index, const Expr& begin, const Expr& end, const Expr& step,
                        const std::function<void()>& body) {
  const Expr turn = values_.variable();
  const ir::Stmt each = ir::LetStmt::make(name_of(index), begin + (turn * step), record(body));
  body_.push_back(serial_loop(name_of(turn), (end - begin + step - 1) / step, each));
}

void BlockBuilder::share(const Expr& count, const std::function<void(const Expr&)>& body) {
  const Expr index = values_.variable();
  loop(index, thread_index(), count, threads_, [&] { body(index); });
}

void BlockBuilder::share(const Expr& columns, const Expr& rows,
                         const std::function<void(const Expr&, const Expr&)>& body) {
  share(columns * rows, [&](const Expr& n) {
    const Expr i = quotient(n, columns);
    body(n - (i * columns), i);
  });
}

Expr BlockBuilder::sum_over(const Expr& count, const Term& term) {
  const Halide::RDom turn(0, (count + threads_ - 1) / threads_);
  const Func own = func_of([&](const Expr& thread) {
    const Expr n = (turn * threads_) + thread;
    return sum(select(n < count, term(n, n < count), 0));
  });
  const Memory parts = shared(threads_, own.type());
  const Memory total = shared(1, own.type());
  compute(spread(own), parts, {threads_});
  barrier();
  const Halide::RDom all(0, threads_);
  fill(total, {1}, [&](const Expr&) { return sum(parts.read(all)); });
  barrier();
  return let(at(total, 0));
}

Expr BlockBuilder::any_of(const Expr& count, const Term& holds) {
  return sum_over(count, [&](const Expr& n, const Expr& wanted) {
           return select(holds(n, wanted), 1, 0);
         }) > 0;
}

Compiled BlockBuilder::finish(const Symbol& symbol, int rows, int columns) const {
  ir::Stmt body = joined(body_);
  for (const auto& [bound, value] : std::views::reverse(values_.bindings())) {
    if (ir::stmt_uses_var(body, bound)) body = ir::LetStmt::make(bound, value, body);
  }
  body = as_device_code(body, values_, offsets_);
  std::ostringstream text;
  text << body;
  return {to_ptx(body, symbol, values_), threads_, shared_bytes_, rows, columns,
          {{".stmt", text.str()}}};
}

}  // namespace attnc::compiler::cuda
