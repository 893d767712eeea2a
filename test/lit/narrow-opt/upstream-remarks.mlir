// RUN: narrow-opt %s --transform-interpreter --verify-diagnostics
// RUN: narrow-opt %s --transform-interpreter -o %t 2>&1 | filecheck %s

module attributes {transform.with_named_sequence} {
  // CHECK: upstream-remarks.mlir:9:3: remark: found it
  // CHECK-NEXT: func.func private @subject()
  // CHECK-NEXT: ^
  // expected-remark@below {{found it}}
  func.func private @subject()

  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %f = transform.structured.match ops{["func.func"]} in %root : (!transform.any_op) -> !transform.any_op
    transform.debug.emit_remark_at %f, "found it" : !transform.any_op
    transform.yield
  }
}
