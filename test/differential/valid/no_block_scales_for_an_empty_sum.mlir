func.func @main(%a: tensor<?x?xbf16>, %scales: tensor<?x0xf32>, %bias: tensor<?xf32>) -> tensor<?x?xf32> {
  %c0 = arith.constant 0 : index
  %m = tensor.dim %a, %c0 : tensor<?x?xbf16>
  %n = tensor.dim %bias, %c0 : tensor<?xf32>
  %k = arith.subi %m, %n : index
  %none = tensor.extract_slice %a[0, 0] [%m, %k] [1, 1] : tensor<?x?xbf16> to tensor<?x?xbf16>
  %0 = "narrow.scaled_matmul"(%none, %none, %scales, %bias) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 1>, transpose_b}
    : (tensor<?x?xbf16>, tensor<?x?xbf16>, tensor<?x0xf32>, tensor<?xf32>) -> tensor<?x?xf32>
  return %0 : tensor<?x?xf32>
}
