// RUN: narrow-opt %s --narrow-to-linalg --narrow-recognize-contractions --narrow-fuse --split-input-file | FileCheck %s

// CHECK-LABEL: @diamond
// CHECK: linalg.generic
// CHECK-NOT: linalg.generic
// CHECK: return
func.func @diamond(%x: tensor<?xf32>) -> tensor<?xbf16> {
  %0 = math.exp %x : tensor<?xf32>
  %1 = arith.addf %0, %x : tensor<?xf32>
  %2 = arith.divf %0, %1 : tensor<?xf32>
  %3 = arith.truncf %2 : tensor<?xf32> to tensor<?xbf16>
  return %3 : tensor<?xbf16>
}

// -----

// CHECK-LABEL: @through_reshapes
// CHECK: linalg.generic
// CHECK-NOT: linalg.generic
// CHECK: "narrow.product_sum"{{.*}} : (f8E4M3FNUZ, bf16) -> f32
// CHECK-NOT: linalg.generic
// CHECK: math.tanh
// CHECK-NOT: linalg.generic
func.func @through_reshapes(%x: tensor<2x3x8xf8E4M3FNUZ>, %w: tensor<4x8xbf16>, %c: tensor<6x4xf32>) -> tensor<2x3x4xf32> {
  %wide_x = arith.extf %x : tensor<2x3x8xf8E4M3FNUZ> to tensor<2x3x8xf32>
  %a = tensor.collapse_shape %wide_x [[0, 1], [2]] : tensor<2x3x8xf32> into tensor<6x8xf32>
  %wide_w = arith.extf %w : tensor<4x8xbf16> to tensor<4x8xf32>
  %empty = tensor.empty() : tensor<8x4xf32>
  %b = linalg.transpose ins(%wide_w : tensor<4x8xf32>) outs(%empty : tensor<8x4xf32>) permutation = [1, 0]
  %0 = linalg.matmul ins(%a, %b : tensor<6x8xf32>, tensor<8x4xf32>) outs(%c : tensor<6x4xf32>) -> tensor<6x4xf32>
  %1 = tensor.expand_shape %0 [[0, 1], [2]] output_shape [2, 3, 4] : tensor<6x4xf32> into tensor<2x3x4xf32>
  %2 = math.tanh %1 : tensor<2x3x4xf32>
  return %2 : tensor<2x3x4xf32>
}

// -----

// A factor is read many times, so what computes it stays apart.
// CHECK-LABEL: @narrowed_factor
// CHECK: arith.truncf
// CHECK: linalg.generic
// CHECK: narrow.product_sum
func.func @narrowed_factor(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %a = arith.truncf %x : tensor<4x4xf32> to tensor<4x4xbf16>
  %0 = linalg.matmul ins(%a, %a : tensor<4x4xbf16>, tensor<4x4xbf16>) outs(%x : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}
