// RUN: narrow-opt %s --narrow-to-linalg --narrow-insert-guards --split-input-file | FileCheck %s

// CHECK-LABEL: @dynamic_sizes
// CHECK: cf.assert {{.*}}guards.mlir:6:8: error: dynamic sizes disagree
func.func @dynamic_sizes(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
  %0 = arith.addf %x, %y : tensor<?xf32>
  return %0 : tensor<?xf32>
}

// -----

// CHECK-LABEL: @static_sizes
// CHECK-NOT: cf.assert
// CHECK: return
func.func @static_sizes(%x: tensor<8xf32>) -> tensor<4xf32> {
  %0 = tensor.extract_slice %x[2] [4] [1] : tensor<8xf32> to tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

// CHECK-LABEL: @division
// CHECK: %[[SAFE:.*]] = arith.select
// CHECK: arith.divsi %arg0, %[[SAFE]]
func.func @division(%a: i32, %b: i32) -> i32 {
  %0 = arith.divsi %a, %b : i32
  return %0 : i32
}
