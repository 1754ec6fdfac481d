!left = tensor<64x64xf16, #tile.mma<warps = 4>>
!loaded = tensor<16x64xf16, #tile.shared<period = 1, phases = 1>>
!sums = tensor<64x16xf32, #tile.mma<warps = 4>>

// The load follows its use into the branch, on both sides of the ring.
// CHECK-LABEL: @roles
// CHECK-NEXT: %[[RING:.*]] = tile.ring : tensor<3x16x64xf16, #tile.shared<period = 1, phases = 8, panels = true>>
// CHECK-NEXT: tile.specialize producer
// CHECK-NEXT: scf.for %[[K:[^ ]*]] = %{{[^ ]*}} to %{{[^ ]*}} step %{{[^ ]*}} : i32 {
// CHECK-NEXT: %[[SEEN:.*]] = arith.cmpi ne, %[[K]]
// CHECK-NEXT: scf.if %[[SEEN]]
// CHECK-NEXT: tile.fill %[[RING]] box(%{{.*}}, %{{.*}}, %[[K]] :
// CHECK-NOT: tile.{{map|dot}}
// CHECK: consumers
// CHECK: scf.if
// CHECK-NEXT: %[[TILE:.*]] = tile.acquire %[[RING]]
// CHECK-NEXT: tile.dot %{{.*}}, transposed %[[TILE]]
// CHECK-NEXT: tile.release %[[RING]]
llvm.func @roles(%map: !llvm.ptr, %address: i64, %yes: i1, %n: i32, %h: f16, %x: f32) {
  %left = tile.map { ^element(%i: i32, %j: i32): tile.yield %h : f16 } : () -> !left
  %sum = tile.map { ^element(%i: i32, %j: i32): tile.yield %x : f32 } : () -> !sums
  scf.for %k = %n to %n step %n : i32 {
    %keys = tile.load box(%map, %yes, %k : !llvm.ptr, i1, i32) { ^row(%i: i32): tile.yield %address, %yes : i64, i1 } : !loaded
    %seen = arith.cmpi ne, %k, %n : i32
    scf.if %seen {
      %scores = tile.dot %left, transposed %keys, %sum : !left, !loaded, !sums
    }
  } {tile.stages = 3 : i32}
  llvm.return
}

// -----

llvm.func @no_loop(%map: !llvm.ptr, %address: i64, %yes: i1, %n: i32) {
  // expected-error @+1 {{needs one use, and the same loop}}
  %keys = tile.load box(%map, %yes, %n : !llvm.ptr, i1, i32) { ^row(%i: i32): tile.yield %address, %yes : i64, i1 } : tensor<16x64xf16>
  llvm.return
}

// -----

// expected-error @+1 {{has no box}}
llvm.func @no_box() {
  llvm.return
}
