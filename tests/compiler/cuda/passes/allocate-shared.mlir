// The swizzle follows the length of a row: 128, 64 and 160 bytes here.
// CHECK-LABEL: @swizzles
// CHECK-DAG: tile.alloc : tensor<1x16x64xf16, #tile.shared<period = 1, phases = 8>>
// CHECK-DAG: tile.alloc : tensor<1x16x32xf16, #tile.shared<period = 2, phases = 4>>
// CHECK-DAG: tile.alloc : tensor<1x16x80xf16, #tile.shared<period = 4, phases = 2>>

// A run of loads has one wait, and outside a loop, no barrier before it.
// CHECK-NOT: tile.{{barrier|wait|load}}
// CHECK: tile.copy
// CHECK-NOT: tile.{{barrier|wait|load}}
// CHECK: tile.copy
// CHECK-NOT: tile.{{barrier|wait|load}}
// CHECK: tile.copy
// CHECK: tile.commit
// CHECK-NEXT: tile.wait 0
// CHECK-NEXT: tile.barrier
// CHECK-NEXT: llvm.return
llvm.func @swizzles(%address: i64, %exists: i1) {
  %a = tile.load { ^row(%i: i32): tile.yield %address, %exists : i64, i1 } : tensor<16x64xf16>
  %b = tile.load { ^row(%i: i32): tile.yield %address, %exists : i64, i1 } : tensor<16x32xf16>
  %c = tile.load { ^row(%i: i32): tile.yield %address, %exists : i64, i1 } : tensor<16x80xf16>
  llvm.return
}

// -----

// In a loop, other warps may still be reading the last tile.
// CHECK-LABEL: @in_a_loop
// CHECK-NEXT: %[[BUFFER:.*]] = tile.alloc
// CHECK-NEXT: scf.for
// CHECK-NEXT: tile.barrier
// CHECK: %[[SLOT:.*]] = tile.slot %[[BUFFER]]
// CHECK-NEXT: tile.copy %[[SLOT]]
// CHECK: tile.commit
// CHECK-NEXT: tile.wait 0
// CHECK-NEXT: tile.barrier
llvm.func @in_a_loop(%address: i64, %exists: i1, %n: i32) {
  scf.for %k = %n to %n step %n : i32 {
    %a = tile.load { ^row(%i: i32): tile.yield %address, %exists : i64, i1 } : tensor<16x64xf16>
  }
  llvm.return
}
