// ERROR: must keep the number of elements
func.func @main(%x: tensor<?xf32>) -> tensor<f32> {
  %shape = arith.constant dense<> : tensor<0xindex>
  %0 = tensor.reshape %x(%shape) : (tensor<?xf32>, tensor<0xindex>) -> tensor<f32>
  return %0 : tensor<f32>
}
