func.func @main(%a: tensor<12xf6E3M2FN>, %c: tensor<f32>) -> tensor<f32> {
  %0 = linalg.dot ins(%a, %a : tensor<12xf6E3M2FN>, tensor<12xf6E3M2FN>) outs(%c : tensor<f32>) -> tensor<f32>
  return %0 : tensor<f32>
}
