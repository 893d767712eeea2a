// ERROR: a size is negative
func.func @main(%x: tensor<?xf32>) -> tensor<0x?xf32> {
  %c0 = arith.constant 0 : index
  %size = tensor.dim %x, %c0 : tensor<?xf32>
  %n = arith.subi %c0, %size : index
  %0 = tensor.empty(%n) : tensor<0x?xf32>
  return %0 : tensor<0x?xf32>
}
