func.func @main(%x: tensor<2x7xbf16>) -> tensor<2x7xbf16> {
  %0 = linalg.softmax dimension(1) ins(%x : tensor<2x7xbf16>) outs(%x : tensor<2x7xbf16>) -> tensor<2x7xbf16>
  return %0 : tensor<2x7xbf16>
}
