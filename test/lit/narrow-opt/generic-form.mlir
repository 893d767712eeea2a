// RUN: narrow-opt %s --allow-unregistered-dialect --emit-bytecode \
// RUN:   | narrow-opt --allow-unregistered-dialect --mlir-print-op-generic | filecheck %s

// CHECK: "func.func"()
// CHECK: "narrow.convert"({{.*}}) : (f32) -> !narrow.float<"e3m4", 3 : i64, 4 : i64, 3 : i64, "fnuz">
// CHECK: "frontend.use"
func.func @round_trip(%x: f32) {
  %y = "narrow.convert"(%x) : (f32) -> !narrow.float<"e3m4", 3, 4, 3, "fnuz">
  "frontend.use"(%y) : (!narrow.float<"e3m4", 3, 4, 3, "fnuz">) -> ()
  return
}
