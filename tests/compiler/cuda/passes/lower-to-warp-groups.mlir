!ring = tensor<2x32x128xbf16, #tile.shared<period = 1, phases = 8, panels = true>>
!shared = tensor<32x128xbf16, #tile.shared<period = 1, phases = 8, panels = true>>
!half = tensor<128x32xbf16, #tile.mma<warps = 8>>
!sums = tensor<128x128xf32, #tile.mma<warps = 8>>

// The producer's group is added, and the barriers take the first kilobyte.
// CHECK-LABEL: @product
// CHECK-SAME: tile.shared_bytes = 17408 : i32, tile.warps = 12
// CHECK: mbarrier.init.shared::cta.b64 [$0], 1;
// CHECK: mbarrier.init.shared::cta.b64 [$0], 8;
// CHECK: bar.sync $0, 384;

// A tile is two boxes.
// CHECK: setmaxnreg.dec.sync.aligned.u32 24;
// CHECK: mbarrier.try_wait.parity
// CHECK: mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], 8192;
// CHECK-COUNT-2: cp.async.bulk.tensor.2d
// CHECK: cp.async.cg
// CHECK: fence.proxy.async

// The second step reads 16 rows further on. Only the first ignores the sum, which is zero.
// CHECK: setmaxnreg.inc.sync.aligned.u32 240;
// CHECK: mbarrier.try_wait.parity
// CHECK: wgmma.fence{{.*}}m64n128k16.f32.bf16.bf16 {{.*}}, right, 0, 1, 1, 1;
// CHECK-SAME: add.s64 right, $64, 128;{{.*}}, right, 1, 1, 1, 1;{{.*}}wgmma.commit_group
// CHECK: wgmma.wait_group.sync.aligned 0;
// CHECK: mbarrier.arrive.shared
llvm.func @product(%map: !llvm.ptr, %address: i64, %yes: i1, %n: i32, %h: bf16) attributes {tile.warps = 8 : i32} {
  %ring = tile.ring : !ring
  tile.specialize producer {
    tile.fill %ring box(%map, %yes, %n : !llvm.ptr, i1, i32) { ^row(%i: i32): tile.yield %address, %yes : i64, i1 } : !ring
    tile.yield
  } consumers {
    %x = arith.constant 0.0 : f32
    %zero = tile.map { ^element(%i: i32, %j: i32): tile.yield %x : f32 } : () -> !sums
    %left = tile.map { ^element(%i: i32, %j: i32): tile.yield %h : bf16 } : () -> !half
    %right = tile.acquire %ring : !ring -> !shared
    %started = tile.dot async %left, %right, %zero : !half, !shared, !sums
    %sum = tile.await %started pending 0 : !sums
    tile.release %ring : !ring
    tile.yield
  }
  llvm.return
}

// -----

!half = tensor<16x16xf16, #tile.mma<warps = 1>>
!sums = tensor<16x16xf32, #tile.mma<warps = 1>>

llvm.func @one_warp(%h: f16, %x: f32) attributes {tile.warps = 1 : i32} {
  %a = tile.map { ^element(%i: i32, %j: i32): tile.yield %h : f16 } : () -> !half
  %zero = tile.map { ^element(%i: i32, %j: i32): tile.yield %x : f32 } : () -> !sums
  // expected-error @+1 {{64 rows for each warp group}}
  %sum = tile.dot async %a, %a, %zero : !half, !half, !sums
  llvm.return
}
