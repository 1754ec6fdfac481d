// CHECK: tile.alloc : tensor<1x64x128xf16, #tile.shared<period = 1, phases = 8, panels = true>>
// CHECK: tile.copy
// CHECK: tile.wait 0
// CHECK-NEXT: tile.barrier
llvm.func @panels(%address: i64, %exists: i1) {
  %a = tile.load { ^row(%i: i32): tile.yield %address, %exists : i64, i1 } : tensor<64x128xf16>
  llvm.return
}
