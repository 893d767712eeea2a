// RUN: narrow-opt %s --narrow-to-linalg --split-input-file | FileCheck %s

// CHECK-LABEL: @tensor_convert
// CHECK: linalg.generic
// CHECK: "narrow.convert"{{.*}}{overflow = "saturate"} : (f32) -> bf16
func.func @tensor_convert(%x: tensor<?xf32>) -> tensor<?xbf16> {
  %0 = "narrow.convert"(%x) {overflow = "saturate"} : (tensor<?xf32>) -> tensor<?xbf16>
  return %0 : tensor<?xbf16>
}

// -----

// CHECK: affine_map<(d0, d1, d2) -> (d0, d2 floordiv 128)>
// CHECK-LABEL: @block_scales
// CHECK: %[[SUM:.*]] = "narrow.product_sum"{{.*}} : (bf16, bf16, f32) -> f32
// CHECK: %[[SCALED:.*]] = arith.mulf %[[SUM]]
// CHECK: "narrow.convert"(%[[SCALED]]) : (f32) -> bf16
func.func @block_scales(%a: tensor<4x256xbf16>, %b: tensor<256x8xbf16>, %s: tensor<4x2xf32>, %t: f32) -> tensor<4x8xbf16> {
  %0 = "narrow.scaled_matmul"(%a, %b, %s, %t) {operandSegmentSizes = array<i32: 1, 1, 1, 1, 0>}
    : (tensor<4x256xbf16>, tensor<256x8xbf16>, tensor<4x2xf32>, f32) -> tensor<4x8xbf16>
  return %0 : tensor<4x8xbf16>
}

// -----

// CHECK-LABEL: @softmax_rounds_once
// CHECK-NOT: -> bf16
// CHECK: math.exp {{.*}} : f32
// CHECK-NOT: -> bf16
// CHECK: arith.divf {{.*}} : f32
// CHECK-NEXT: (f32) -> bf16
func.func @softmax_rounds_once(%x: tensor<4x8xbf16>) -> tensor<4x8xbf16> {
  %0 = linalg.softmax dimension(1) ins(%x : tensor<4x8xbf16>) outs(%x : tensor<4x8xbf16>) -> tensor<4x8xbf16>
  return %0 : tensor<4x8xbf16>
}
