// The first released form of every op and type. Later releases must keep reading it.
// RUN: narrow-opt %s --emit-bytecode | narrow-opt | FileCheck %s
// RUN: narrow-opt %s --narrow-lower=target=gfx942 | FileCheck %s --check-prefix=LOWERED

// LOWERED-NOT: "narrow.
// LOWERED: amdgpu.mfma
// LOWERED-NOT: "narrow.

!own = !narrow.float<"e3m4 é", 3, 4, 3, "fn">

// CHECK-LABEL: @convert
// CHECK: {limit = 2.240000e+02 : f64, overflow = "saturate_inf", rounding = "stochastic"}
// CHECK: {unsigned} : (i8) -> !narrow.float<"e3m4 \C3\A9", 3 : i64, 4 : i64, 3 : i64, "fn">
// CHECK: {result_format = bf16, source_format = f8E5M2}
func.func @convert(%x: vector<4xf32>, %r: vector<4xi32>, %n: i8) -> (vector<4xf8E4M3FNUZ>, !own, i16) {
  %0 = "narrow.convert"(%x, %r) {rounding = "stochastic", overflow = "saturate_inf", limit = 224.0}
    : (vector<4xf32>, vector<4xi32>) -> vector<4xf8E4M3FNUZ>
  %1 = "narrow.convert"(%n) {unsigned} : (i8) -> !own
  %2 = "narrow.convert"(%n) {source_format = f8E5M2, result_format = bf16} : (i8) -> i16
  return %0, %1, %2 : vector<4xf8E4M3FNUZ>, !own, i16
}

// CHECK-LABEL: @linear
// CHECK: "narrow.ocp_to_fnuz"
// CHECK: "narrow.scaled_matmul"{{.*}}transpose_b
func.func @linear(%a: tensor<4x256xf8E4M3FNUZ>, %w: tensor<8x256xf8E4M3FN>, %s: tensor<8x2xf32>,
                  %bias: tensor<8xbf16>) -> tensor<4x8xbf16> {
  %b, %t = "narrow.ocp_to_fnuz"(%w, %s)
    : (tensor<8x256xf8E4M3FN>, tensor<8x2xf32>) -> (tensor<8x256xf8E4M3FNUZ>, tensor<8x2xf32>)
  %0 = "narrow.scaled_matmul"(%a, %b, %t, %bias)
    {operandSegmentSizes = array<i32: 1, 1, 0, 1, 1>, transpose_b}
    : (tensor<4x256xf8E4M3FNUZ>, tensor<8x256xf8E4M3FNUZ>, tensor<8x2xf32>, tensor<8xbf16>) -> tensor<4x8xbf16>
  return %0 : tensor<4x8xbf16>
}

// CHECK-LABEL: @recognised
// CHECK: "narrow.product_sum"{{.*}}{lhs_format = f8E4M3FNUZ}
func.func @recognised(%a: memref<64xi8>, %b: memref<64xbf16>, %c: memref<f32>) {
  linalg.generic {indexing_maps = [affine_map<(k) -> (k)>, affine_map<(k) -> (k)>, affine_map<(k) -> ()>],
                  iterator_types = ["reduction"]}
      ins(%a, %b : memref<64xi8>, memref<64xbf16>) outs(%c : memref<f32>) {
  ^bb0(%x: i8, %y: bf16, %old: f32):
    %sum = "narrow.product_sum"(%x, %y) {lhs_format = f8E4M3FNUZ} : (i8, bf16) -> f32
    linalg.yield %sum : f32
  }
  return
}
