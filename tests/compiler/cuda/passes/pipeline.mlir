// Two copies start before the loop, and each iteration starts the one after next.
// CHECK-LABEL: @three_stages
// CHECK: tile.alloc : tensor<3x16x64xf16>
// CHECK: tile.copy
// CHECK: tile.commit
// CHECK: tile.copy
// CHECK: tile.commit
// CHECK-NEXT: scf.for %[[K:.*]] = %[[BEGIN:.*]] to %[[END:.*]] step %[[STEP:[^ ]*]]
// CHECK-NEXT: %[[DONE:.*]] = arith.subi %[[K]], %[[BEGIN]]
// CHECK-NEXT: %[[TURN:.*]] = arith.divui %[[DONE]], %[[STEP]]
// CHECK-NEXT: tile.wait 1
// CHECK-NEXT: tile.barrier
// CHECK-NEXT: %[[TWO:.*]] = arith.constant 2
// CHECK-NEXT: %[[LATER:.*]] = arith.addi %[[TURN]], %[[TWO]]
// CHECK: %[[INSIDE:.*]] = arith.cmpi slt, %[[INDEX:.*]], %[[END]]
// CHECK-NEXT: scf.if %[[INSIDE]]
// CHECK: arith.remui %[[LATER]]
// CHECK: tile.copy
// CHECK: arith.extui %[[INDEX]]
// CHECK: tile.commit
// CHECK: %[[CURRENT:.*]] = arith.remui %[[TURN]]
// CHECK-NEXT: tile.slot %{{.*}}[%[[CURRENT]]]
// CHECK-NOT: tile.
// CHECK: llvm.return
llvm.func @three_stages(%address: i64, %exists: i1, %begin: i32, %end: i32, %step: i32) {
  %zero = arith.constant 0 : i32
  %buffer = tile.alloc : tensor<1x16x64xf16>
  scf.for %k = %begin to %end step %step : i32 {
    tile.barrier
    %slot = tile.slot %buffer[%zero] : tensor<1x16x64xf16> -> tensor<16x64xf16>
    tile.copy %slot {
    ^row(%i: i32):
      %at = arith.extui %k : i32 to i64
      tile.yield %at, %exists : i64, i1
    } : tensor<16x64xf16>
    tile.commit
    tile.wait 0
    tile.barrier
  } {tile.stages = 3 : i32}
  llvm.return
}

// -----

// CHECK-LABEL: @one_stage
// CHECK: tile.alloc : tensor<1x16x64xf16>
// CHECK-NEXT: scf.for
// CHECK-NEXT: tile.barrier
// CHECK: tile.wait 0
llvm.func @one_stage(%address: i64, %exists: i1, %begin: i32, %end: i32, %step: i32) {
  %zero = arith.constant 0 : i32
  %buffer = tile.alloc : tensor<1x16x64xf16>
  scf.for %k = %begin to %end step %step : i32 {
    tile.barrier
    %slot = tile.slot %buffer[%zero] : tensor<1x16x64xf16> -> tensor<16x64xf16>
    tile.copy %slot {
    ^row(%i: i32):
      %at = arith.extui %k : i32 to i64
      tile.yield %at, %exists : i64, i1
    } : tensor<16x64xf16>
    tile.commit
    tile.wait 0
    tile.barrier
  } {tile.stages = 1 : i32}
  llvm.return
}

// -----

llvm.func @needs_the_iteration(%address: i64, %exists: i1, %begin: i32, %end: i32, %step: i32) {
  %zero = arith.constant 0 : i32
  %buffer = tile.alloc : tensor<1x16x64xf16>
  // expected-error @below {{cannot be pipelined}}
  scf.for %k = %begin to %end step %step : i32 {
    %twice = arith.addi %k, %k : i32
    tile.barrier
    %slot = tile.slot %buffer[%zero] : tensor<1x16x64xf16> -> tensor<16x64xf16>
    tile.copy %slot {
    ^row(%i: i32):
      %at = arith.extui %twice : i32 to i64
      tile.yield %at, %exists : i64, i1
    } : tensor<16x64xf16>
    tile.commit
    tile.wait 0
    tile.barrier
  } {tile.stages = 2 : i32}
  llvm.return
}
