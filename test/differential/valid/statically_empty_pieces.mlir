func.func @main(%x: tensor<3x?xbf16>, %none: tensor<0x?xbf16>, %filler: bf16) -> (tensor<3x?xbf16>, tensor<0x?xbf16>, tensor<2x?xbf16>, tensor<?xbf16>) {
  %0 = tensor.concat dim(0) %x, %none : (tensor<3x?xbf16>, tensor<0x?xbf16>) -> tensor<3x?xbf16>
  %1 = tensor.concat dim(1) %none, %none : (tensor<0x?xbf16>, tensor<0x?xbf16>) -> tensor<0x?xbf16>
  %2 = tensor.pad %none low[2, 1] high[0, 0] {
  ^bb0(%i: index, %j: index):
    tensor.yield %filler : bf16
  } : tensor<0x?xbf16> to tensor<2x?xbf16>
  %3 = tensor.collapse_shape %none [[0, 1]] : tensor<0x?xbf16> into tensor<?xbf16>
  return %0, %1, %2, %3 : tensor<3x?xbf16>, tensor<0x?xbf16>, tensor<2x?xbf16>, tensor<?xbf16>
}
