func.func @main(%x: tensor<19xf32>) -> (tensor<19xf32>, tensor<19xf32>) {
  %zero = arith.constant dense<0.0> : tensor<19xf32>
  %signed = math.copysign %zero, %x : tensor<19xf32>
  %0 = arith.maximumf %zero, %signed : tensor<19xf32>
  %1 = arith.minimumf %signed, %zero : tensor<19xf32>
  return %0, %1 : tensor<19xf32>, tensor<19xf32>
}
