// RUN: narrow-opt %s --narrow-to-linalg --narrow-recognize-contractions --narrow-fuse --verify-diagnostics

func.func @scaled_first(%x: tensor<4x4xf8E4M3FNUZ>, %s: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %wide = arith.extf %x : tensor<4x4xf8E4M3FNUZ> to tensor<4x4xf32>
  %a = arith.mulf %wide, %s : tensor<4x4xf32>
  // expected-remark@+1 {{multiplies in f32, as an operand is computed from f8E4M3FNUZ values first}}
  %0 = linalg.matmul ins(%a, %s : tensor<4x4xf32>, tensor<4x4xf32>) outs(%s : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}
