// RUN: narrow-opt %s --split-input-file --narrow-expand-math | FileCheck %s

// CHECK-LABEL: @exact_instructions
// CHECK-NEXT: math.absf
// CHECK-NEXT: math.sqrt
// CHECK-NEXT: math.fma
// CHECK-NEXT: math.copysign
// CHECK-NEXT: return
func.func @exact_instructions(%x: f32) -> f32 {
  %size = math.absf %x : f32
  %root = math.sqrt %size : f32
  %sum = math.fma %root, %x, %x : f32
  %r = math.copysign %sum, %x : f32
  return %r : f32
}

// -----

// CHECK-LABEL: @narrow_type
// CHECK-NEXT: math.exp %{{.*}} : bf16
func.func @narrow_type(%x: bf16) -> bf16 {
  %r = math.exp %x : bf16
  return %r : bf16
}

// -----

// CHECK-LABEL: @whole_tensor
// CHECK-NEXT: math.exp %{{.*}} : tensor<?xf32>
func.func @whole_tensor(%x: tensor<?xf32>) -> tensor<?xf32> {
  %r = math.exp %x : tensor<?xf32>
  return %r : tensor<?xf32>
}
