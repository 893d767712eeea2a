// RUN: narrow-opt %s --narrow-bufferize | FileCheck %s

// CHECK-LABEL: @argument_as_output
// CHECK: %[[FRESH:.*]] = memref.alloc
// CHECK: linalg.generic {{.*}} outs(%[[FRESH]]
// CHECK: memref.store %arg1, %[[FRESH]]
// CHECK: return %[[FRESH]]
func.func @argument_as_output(%x: tensor<4xbf16>, %v: bf16, %i: index) -> tensor<4xbf16> {
  %0 = tensor.insert %v into %x[%i] : tensor<4xbf16>
  return %0 : tensor<4xbf16>
}
