!half = tensor<64x64xf16>
!sums = tensor<64x64xf32>

// Two products that start together share a turn.
// CHECK: tile.take_turn
// CHECK-NEXT: tile.dot
// CHECK-NEXT: tile.dot
// CHECK-NEXT: tile.pass_turn
// CHECK-NEXT: tile.await
// CHECK-NEXT: tile.await
// CHECK-NEXT: llvm.return
llvm.func @turns(%h: f16, %x: f32) attributes {tile.take_turns} {
  %a = tile.map { ^element(%i: i32, %j: i32): tile.yield %h : f16 } : () -> !half
  %zero = tile.map { ^element(%i: i32, %j: i32): tile.yield %x : f32 } : () -> !sums
  %first = tile.dot async %a, %a, %zero : !half, !half, !sums
  %second = tile.dot async %a, transposed %a, %zero : !half, !half, !sums
  %s = tile.await %first pending 1 : !sums
  %t = tile.await %second pending 0 : !sums
  llvm.return
}
