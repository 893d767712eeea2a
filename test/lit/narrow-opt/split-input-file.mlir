// RUN: narrow-opt %s --split-input-file --verify-diagnostics --mlir-print-debuginfo \
// RUN:   --mlir-print-local-scope | filecheck %s

// CHECK-LABEL: func.func private @first
func.func private @first()

// -----

// expected-note@below {{see existing symbol definition here}}
func.func private @twice()
// expected-error@below {{redefinition of symbol named 'twice'}}
func.func private @twice()

// -----

// CHECK-LABEL: func.func private @keeps_its_line
// CHECK-SAME: split-input-file.mlir":18:1)
func.func private @keeps_its_line()

// -----

func.func @our_verifier_runs(%x: f32) -> bf16 {
  // expected-error@+1 {{sideways}}
  %y = "narrow.convert"(%x) {rounding = "sideways"} : (f32) -> bf16
  return %y : bf16
}
