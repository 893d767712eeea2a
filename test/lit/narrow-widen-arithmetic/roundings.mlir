// RUN: narrow-opt %s --narrow-widen-arithmetic --canonicalize --split-input-file | FileCheck %s

// CHECK-LABEL: @rounds_between_ops
// CHECK: %[[SUM:.*]] = arith.addf {{.*}} : f32
// CHECK: %[[ROUNDED:.*]] = "narrow.convert"(%[[SUM]]) : (f32) -> f8E4M3FNUZ
// CHECK: %[[WIDE:.*]] = "narrow.convert"(%[[ROUNDED]])
// CHECK: arith.subf %[[WIDE]]
func.func @rounds_between_ops(%a: f8E4M3FNUZ, %b: f8E4M3FNUZ) -> f8E4M3FNUZ {
  %0 = arith.addf %a, %b : f8E4M3FNUZ
  %1 = arith.subf %0, %a : f8E4M3FNUZ
  return %1 : f8E4M3FNUZ
}

// -----

// CHECK-LABEL: @keeps_the_mode
// CHECK: {rounding = "upward"} : (vector<2xf64>) -> vector<2xf32>
func.func @keeps_the_mode(%x: vector<2xf64>) -> vector<2xf32> {
  %0 = arith.truncf %x upward : vector<2xf64> to vector<2xf32>
  return %0 : vector<2xf32>
}
