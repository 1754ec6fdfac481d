!ring = tensor<2x64x64xf16>
!shared = tensor<64x64xf16>
!half = tensor<64x64xf16, #tile.mma<warps = 4>>
!sums = tensor<64x64xf32, #tile.mma<warps = 4>>

// CHECK-LABEL: @two_products
// CHECK: %[[KEYS:.*]] = tile.ring
// CHECK: %[[VALUES:.*]] = tile.ring
// CHECK: %[[LAST:.*]]:3 = scf.for {{.*}} iter_args(%[[O:.*]] = %{{.*}}, %[[P:.*]] = %{{.*}}, %[[OWED:.*]] = %false)

// With a debt, both products start, and the reduction runs between their waits.
// CHECK-NEXT: scf.if %[[OWED]]
// CHECK: %[[SCORES:.*]] = tile.dot async
// CHECK-NEXT: %[[V:.*]] = tile.acquire %[[VALUES]]
// CHECK-NEXT: %[[DEBT:.*]] = tile.dot async %[[P]], %[[V]], %[[O]]
// CHECK-NEXT: tile.await %[[SCORES]] pending 1
// CHECK-NEXT: tile.release %[[KEYS]]
// CHECK-NEXT: tile.reduce
// CHECK: %[[PAID:.*]] = tile.await %[[DEBT]] pending 0
// CHECK-NEXT: tile.release %[[VALUES]]
// CHECK-NEXT: %[[NEXT:.*]] = tile.map
// CHECK: scf.yield %[[PAID]], %[[NEXT]], %true

// CHECK-NEXT: else
// CHECK-NOT: tile.acquire %[[VALUES]]
// CHECK: pending 0
// CHECK-NOT: tile.acquire %[[VALUES]]
// CHECK: scf.yield %[[O]],

// CHECK: %[[TOTAL:.*]] = scf.if %[[LAST]]#2
// CHECK: tile.dot async %[[LAST]]#1, %{{.*}}, %[[LAST]]#0
// CHECK: tile.store %[[TOTAL]]
llvm.func @two_products(%address: i64, %exists: i1, %n: i32, %h: f16, %x: f32) attributes {tile.overlap} {
  %keys = tile.ring : !ring
  %values = tile.ring : !ring
  %zero = tile.map { ^element(%i: i32, %j: i32): tile.yield %x : f32 } : () -> !sums
  %total = scf.for %block = %n to %n step %n iter_args(%o = %zero) -> !sums : i32 {
    %k = tile.acquire %keys : !ring -> !shared
    %first = tile.dot async %k, transposed %k, %zero : !shared, !shared, !sums
    %s = tile.await %first pending 0 : !sums
    tile.release %keys : !ring
    %peak = tile.reduce %s { ^join(%a: f32, %b: f32): tile.yield %a : f32 } : (!sums) -> tensor<64x1xf32>
    %p = tile.map %s { ^element(%i: i32, %j: i32, %e: f32): tile.yield %h : f16 } : (!sums) -> !half
    %v = tile.acquire %values : !ring -> !shared
    %second = tile.dot async %p, %v, %o : !half, !shared, !sums
    %next = tile.await %second pending 0 : !sums
    tile.release %values : !ring
    scf.yield %next : !sums
  }
  tile.store %total { ^row(%i: i32): tile.yield %address, %exists : i64, i1 } : !sums
  llvm.return
}

// -----

llvm.func @no_product(%n: i32) attributes {tile.overlap} {
  // expected-error @+1 {{cannot overlap}}
  %last = scf.for %k = %n to %n step %n iter_args(%x = %n) -> i32 : i32 {
    scf.yield %k : i32
  }
  llvm.return
}
