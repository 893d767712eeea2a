// RUN: narrow-opt %s --narrow-use-codes | FileCheck %s

!own = !narrow.float<"e4m6", 4, 6, 7, "fnuz">

// CHECK-LABEL: @own_format(%arg0: tensor<4xi16>) -> tensor<4xi8>
// CHECK: {result_format = f4E2M1FN, source_format = !narrow.float<"e4m6"
func.func @own_format(%x: tensor<4x!own>) -> tensor<4xf4E2M1FN> {
  %0 = "narrow.convert"(%x) : (tensor<4x!own>) -> tensor<4xf4E2M1FN>
  return %0 : tensor<4xf4E2M1FN>
}

// CHECK-LABEL: @builtin_stays(%arg0: f8E4M3FNUZ)
func.func @builtin_stays(%x: f8E4M3FNUZ) {
  return
}
