func.func @main(%a: tensor<5x32xbf16>) -> tensor<5x5xf64> {
  %scale = arith.constant 0.3 : f32
  %0 = "narrow.scaled_matmul"(%a, %a, %scale) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>, transpose_b}
    : (tensor<5x32xbf16>, tensor<5x32xbf16>, f32) -> tensor<5x5xf64>
  return %0 : tensor<5x5xf64>
}
