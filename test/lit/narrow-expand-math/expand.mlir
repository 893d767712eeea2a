// RUN: narrow-opt %s --split-input-file --narrow-expand-math | FileCheck %s

// CHECK-LABEL: @f32_is_computed_in_f64
// CHECK: arith.extf %{{.*}} : f32 to f64
// CHECK-NOT: math.exp
// CHECK: arith.truncf %{{.*}} : f64 to f32
// CHECK-NOT: math.exp
// CHECK: return
func.func @f32_is_computed_in_f64(%x: f32) -> f32 {
  %r = math.exp %x : f32
  return %r : f32
}

// -----

// CHECK-LABEL: @vector_2d
// CHECK-NOT: math.log
// CHECK: arith.divf %{{.*}} : vector<2x3xf64>
// CHECK-NOT: math.log
// CHECK: return
func.func @vector_2d(%x: vector<2x3xf64>) -> vector<2x3xf64> {
  %r = math.log %x : vector<2x3xf64>
  return %r : vector<2x3xf64>
}

// -----

// CHECK-LABEL: @vector_0d
// CHECK-NOT: math.tanh
// CHECK: arith.truncf %{{.*}} : vector<f64> to vector<f32>
func.func @vector_0d(%x: vector<f32>) -> vector<f32> {
  %r = math.tanh %x : vector<f32>
  return %r : vector<f32>
}

// -----

// CHECK-LABEL: @rounding_stays_in_its_type
// CHECK-NOT: {{f64|math.floor}}
// CHECK: return
func.func @rounding_stays_in_its_type(%x: f32) -> f32 {
  %r = math.floor %x : f32
  return %r : f32
}

// -----

// CHECK-LABEL: @constant_power_is_multiplied_out
// CHECK: %[[X:.*]] = arith.extf
// CHECK-NEXT: %[[SQUARE:.*]] = arith.mulf %[[X]], %[[X]]
// CHECK-NEXT: %[[CUBE:.*]] = arith.mulf %[[SQUARE]], %[[X]]
// CHECK-NEXT: arith.truncf %[[CUBE]]
func.func @constant_power_is_multiplied_out(%x: vector<4xf32>) -> vector<4xf32> {
  %three = arith.constant dense<3> : vector<4xi64>
  %r = math.fpowi %x, %three : vector<4xf32>, vector<4xi64>
  return %r : vector<4xf32>
}
