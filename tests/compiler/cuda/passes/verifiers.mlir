%a, %sum = builtin.unrealized_conversion_cast to tensor<16x32xf16>, tensor<16x16xf32>
// expected-error @below {{shapes do not multiply}}
%c = tile.dot %a, %a, %sum : tensor<16x32xf16>, tensor<16x32xf16>, tensor<16x16xf32>

// -----

%a, %sum = builtin.unrealized_conversion_cast to tensor<16x8xf16>, tensor<16x16xf32>
// expected-error @below {{multiples of 16}}
%c = tile.dot %a, transposed %a, %sum : tensor<16x8xf16>, tensor<16x8xf16>, tensor<16x16xf32>

// -----

%a, %b, %sum = builtin.unrealized_conversion_cast to tensor<16x16xf16>, tensor<16x16xbf16>, tensor<16x16xf32>
// expected-error @below {{factors of one type}}
%c = tile.dot %a, %b, %sum : tensor<16x16xf16>, tensor<16x16xbf16>, tensor<16x16xf32>

// -----

// expected-error @below {{needs a region of type '(i32) -> (i64, i1)'}}
%a = tile.load { ^row(%i: i32): tile.yield %i : i32 } : tensor<16x16xf16>

// -----

%a = builtin.unrealized_conversion_cast to tensor<16x8xf32>
// expected-error @below {{does not broadcast}}
%b = tile.map %a {
^at(%i: i32, %j: i32, %x: f32):
  tile.yield %x : f32
} : (tensor<16x8xf32>) -> tensor<16x16xf32>

// -----

%a = builtin.unrealized_conversion_cast to tensor<16x8xf32>
// expected-error @below {{must give one column}}
%b = tile.reduce %a {
^join(%x: f32, %y: f32):
  tile.yield %x : f32
} : (tensor<16x8xf32>) -> tensor<16x8xf32>
