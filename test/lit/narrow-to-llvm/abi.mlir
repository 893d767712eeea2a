// RUN: narrow-opt %s --narrow-to-llvm --split-input-file --verify-diagnostics | FileCheck %s

// bf16 keeps its type where C sees it, and moves as an integer inside.
// CHECK-LABEL: llvm.func @store(%arg0: bf16
// CHECK: llvm.store {{.*}} : i16
// CHECK: llvm.func @_mlir_ciface_store
func.func @store(%x: bf16, %to: memref<bf16>) {
  memref.store %x, %to[] : memref<bf16>
  return
}

// -----

func.func @not_lowered() {
  // expected-error@+1 {{has no lowering to LLVM}}
  amdgpu.lds_barrier
  return
}

// -----

func.func @still_linalg(%x: f32, %to: memref<4xf32>) {
  // expected-error@+1 {{'linalg.fill' op is not lowered; run narrow-lower}}
  linalg.fill ins(%x : f32) outs(%to : memref<4xf32>)
  return
}
