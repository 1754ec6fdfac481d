// What is loaded goes to shared memory, and the rest to registers, through loops too.
// CHECK-LABEL: @product
// CHECK: tile.load
// CHECK: } : tensor<32x32xf16, #tile.shared<period = 1, phases = 1>>
// CHECK: tile.map
// CHECK: } : () -> tensor<32x32xf32, #tile.mma<warps = 2>>
// CHECK: scf.for {{.*}} -> (tensor<32x32xf32, #tile.mma<warps = 2>>)
// CHECK: tile.dot {{.*}}#tile.shared{{.*}}#tile.shared{{.*}}#tile.mma<warps = 2>>
llvm.func @product(%address: i64, %exists: i1, %n: i32, %x: f32) attributes {tile.warps = 2 : i32} {
  %a = tile.load { ^row(%i: i32): tile.yield %address, %exists : i64, i1 } : tensor<32x32xf16>
  %start = tile.map { ^at(%i: i32, %j: i32): tile.yield %x : f32 } : () -> tensor<32x32xf32>
  %total = scf.for %k = %n to %n step %n iter_args(%sum = %start) -> tensor<32x32xf32> : i32 {
    %next = tile.dot %a, %a, %sum : tensor<32x32xf16>, tensor<32x32xf16>, tensor<32x32xf32>
    scf.yield %next : tensor<32x32xf32>
  }
  llvm.return
}

// -----

// expected-error @below {{needs the attribute tile.warps}}
llvm.func @no_warps() {
  llvm.return
}

// -----

llvm.func @too_few_rows(%x: f32) attributes {tile.warps = 4 : i32} {
  // expected-error @below {{does not divide among 4 warps}}
  %a = tile.map { ^at(%i: i32, %j: i32): tile.yield %x : f32 } : () -> tensor<32x8xf32>
  llvm.return
}

// -----

llvm.func @stores_a_load(%address: i64, %exists: i1) attributes {tile.warps = 1 : i32} {
  %a = tile.load { ^row(%i: i32): tile.yield %address, %exists : i64, i1 } : tensor<16x16xf16>
  // expected-error @below {{uses a loaded tile, which only a product can}}
  tile.store %a { ^row(%i: i32): tile.yield %address, %exists : i64, i1 } : tensor<16x16xf16>
  llvm.return
}

// -----

llvm.func @right_in_registers(%h: f16, %x: f32) attributes {tile.warps = 1 : i32} {
  %a = tile.map { ^at(%i: i32, %j: i32): tile.yield %h : f16 } : () -> tensor<16x16xf16>
  %sum = tile.map { ^at(%i: i32, %j: i32): tile.yield %x : f32 } : () -> tensor<16x16xf32>
  // expected-error @below {{needs a right factor that is loaded}}
  %c = tile.dot %a, %a, %sum : tensor<16x16xf16>, tensor<16x16xf16>, tensor<16x16xf32>
  llvm.return
}
