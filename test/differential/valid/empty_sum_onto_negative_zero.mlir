func.func @main(%a: tensor<0xbf16>) -> tensor<f32> {
  %start = arith.constant dense<-0.0> : tensor<f32>
  %0 = linalg.dot ins(%a, %a : tensor<0xbf16>, tensor<0xbf16>) outs(%start : tensor<f32>) -> tensor<f32>
  return %0 : tensor<f32>
}
