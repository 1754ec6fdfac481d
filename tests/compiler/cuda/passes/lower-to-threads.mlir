!registers = tensor<16x16xf32, #tile.mma<warps = 1>>
!column = tensor<16x1xf32, #tile.mma<warps = 1>>
!shared = tensor<16x16xbf16, #tile.shared<period = 4, phases = 2>>
!buffer = tensor<3x16x16xbf16, #tile.shared<period = 4, phases = 2>>

// CHECK: llvm.mlir.global external @shared_memory() {addr_space = 3
// CHECK-LABEL: @product
// CHECK-SAME: tile.shared_bytes = 1536
// CHECK-NOT: tensor<
llvm.func @product(%address: i64, %exists: i1, %n: i32, %x: f32) attributes {tile.warps = 1 : i32} {
  %buffer = tile.alloc : !buffer
  %a = tile.slot %buffer[%n] : !buffer -> !shared

  // 32 lanes copy the tile's 32 chunks at once.
  // CHECK: cp.async.cg.shared.global.16.s
  // CHECK-NOT: cp.async.cg
  // CHECK: cp.async.commit.group
  // CHECK: cp.async.wait.group
  // CHECK: barrier.cta.sync
  tile.copy %a { ^row(%i: i32): tile.yield %address, %exists : i64, i1 } : !shared
  tile.commit
  tile.wait 0
  tile.barrier

  // A right factor is turned as it is read, unless it is stored transposed.
  // CHECK: ldmatrix.sync.aligned.m8n8.x4.b16
  // CHECK: ldmatrix.sync.aligned.m8n8.x4.trans.b16
  // CHECK-COUNT-2: mma.m16n8k16.row.col.bf16
  // CHECK-NOT: x4.trans
  // CHECK-COUNT-2: mma.m16n8k16.row.col.bf16
  // CHECK-NOT: mma.m16n8k16
  %start = tile.map { ^at(%i: i32, %j: i32): tile.yield %x : f32 } : () -> !registers
  %once = tile.dot %a, %a, %start : !shared, !shared, !registers
  %twice = tile.dot %a, transposed %a, %once : !shared, !shared, !registers

  // A thread has four elements of a row, and three other lanes have the rest.
  // CHECK-COUNT-3: arith.addf
  // CHECK-COUNT-4: shfl.sync.bfly
  // CHECK-NOT: shfl.sync
  %sums = tile.reduce %twice {
  ^join(%p: f32, %q: f32):
    %both = arith.addf %p, %q : f32
    tile.yield %both : f32
  } : (!registers) -> !column

  // CHECK-COUNT-2: llvm.store {{.*}} : f32
  // CHECK-NOT: {{llvm.store|tensor<}}
  // CHECK: llvm.return
  tile.store %sums { ^row(%i: i32): tile.yield %address, %exists : i64, i1 } : !column
  llvm.return
}

// -----

llvm.func @no_layout(%x: f32) attributes {tile.warps = 1 : i32} {
  // expected-error @below {{needs a layout}}
  %a = tile.map { ^at(%i: i32, %j: i32): tile.yield %x : f32 } : () -> tensor<16x8xf32>
  llvm.return
}

// -----

// expected-error @below {{needs the attribute tile.warps}}
llvm.func @no_warps() {
  llvm.return
}
