// RUN: narrow-opt %s --narrow-to-linalg --narrow-recognize-contractions --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @narrow_accumulator
// CHECK: "narrow.product_sum"{{.*}} : (bf16, bf16) -> f32
// CHECK: arith.addf {{.*}} : f32
// CHECK: (f32) -> bf16
func.func @narrow_accumulator(%a: tensor<4x8xbf16>, %b: tensor<8xbf16>, %c: tensor<4xbf16>) -> tensor<4xbf16> {
  %0 = linalg.matvec ins(%a, %b : tensor<4x8xbf16>, tensor<8xbf16>) outs(%c : tensor<4xbf16>) -> tensor<4xbf16>
  return %0 : tensor<4xbf16>
}

// -----

// CHECK-LABEL: @mixed_types
// CHECK: "narrow.product_sum"{{.*}} : (f8E4M3FNUZ, f8E5M2FNUZ) -> f32
func.func @mixed_types(%a: memref<4x8xf8E4M3FNUZ>, %b: memref<8x2xf8E5M2FNUZ>, %c: memref<4x2xf32>) {
  linalg.matmul ins(%a, %b : memref<4x8xf8E4M3FNUZ>, memref<8x2xf8E5M2FNUZ>) outs(%c : memref<4x2xf32>)
  return
}

// -----

// CHECK-LABEL: @doubles
// CHECK-NOT: narrow.product_sum
func.func @doubles(%a: memref<4x4xf64>, %c: memref<4x4xf64>) {
  // expected-remark@+1 {{plain reduction rather than a matmul kernel: it computes in f64}}
  linalg.matmul ins(%a, %a : memref<4x4xf64>, memref<4x4xf64>) outs(%c : memref<4x4xf64>)
  return
}
