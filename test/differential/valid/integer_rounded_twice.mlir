// 2^60 + 2^36 + 1 becomes a tie in f64, so rounding it straight to f32 gives another result.
func.func @main(%x: tensor<19xi8>, %flag: i1) -> (tensor<19xf16>, f32) {
  %0 = arith.sitofp %x : tensor<19xi8> to tensor<19xf32>
  %1 = arith.truncf %0 : tensor<19xf32> to tensor<19xf16>
  %above = arith.constant 0x1000001000000001 : i64
  %further = arith.constant 0x1000001000000002 : i64
  %2 = arith.select %flag, %above, %further : i64
  %3 = arith.sitofp %2 : i64 to f64
  %4 = arith.truncf %3 : f64 to f32
  return %1, %4 : tensor<19xf16>, f32
}
