// RUN: narrow-opt %s --pass-pipeline='builtin.module(builtin.module(func.func(narrow-verify,canonicalize)))' \
// RUN:   | filecheck %s
// A flag nests a pass on the op that it is restricted to.
// RUN: narrow-opt %s --affine-loop-tile=tile-size=2 | filecheck %s --check-prefix=FLAG

// CHECK-LABEL: func.func @outer
// CHECK: affine.for
// FLAG: affine.for %{{.*}} = 0 to 8 step 2
func.func @outer() {
  affine.for %i = 0 to 8 {
    %unused = arith.addi %i, %i : index
  }
  return
}

module {
  // CHECK-LABEL: func.func @inner
  // CHECK-NEXT: return
  func.func @inner() {
    %unused = arith.constant 0 : index
    return
  }
}
