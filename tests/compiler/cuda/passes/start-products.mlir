!half = tensor<64x64xf16>
!sums = tensor<64x64xf32>

// The tile is released, and the sum used, only after the wait.
// CHECK: %[[STARTED:.*]] = tile.dot async
// CHECK-NEXT: %[[SUM:.*]] = tile.await %[[STARTED]] pending 0
// CHECK-NEXT: tile.release
// CHECK-NEXT: tile.store %[[SUM]]
llvm.func @product(%address: i64, %exists: i1, %x: f32) {
  %ring = tile.ring : tensor<2x64x64xf16>
  %zero = tile.map { ^element(%i: i32, %j: i32): tile.yield %x : f32 } : () -> !sums
  %a = tile.acquire %ring : tensor<2x64x64xf16> -> !half
  %sum = tile.dot %a, %a, %zero : !half, !half, !sums
  tile.release %ring : tensor<2x64x64xf16>
  tile.store %sum { ^row(%i: i32): tile.yield %address, %exists : i64, i1 } : !sums
  llvm.return
}
