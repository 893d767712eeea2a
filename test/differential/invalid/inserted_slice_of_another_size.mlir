// ERROR: must have the slice's sizes
func.func @main(%x: tensor<?xf32>, %into: tensor<900xf32>) -> tensor<900xf32> {
  %n = arith.constant 800 : index
  %0 = tensor.insert_slice %x into %into[0] [%n] [1] : tensor<?xf32> into tensor<900xf32>
  return %0 : tensor<900xf32>
}
