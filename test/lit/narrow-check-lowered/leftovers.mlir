// RUN: narrow-opt %s --narrow-check-lowered=target=x86-64 --split-input-file --verify-diagnostics

func.func @cast(%x: f32) -> f8E4M3FNUZ {
  // expected-error@+1 {{'arith.truncf' op cannot be lowered for x86-64: it computes on f8E4M3FNUZ}}
  %0 = arith.truncf %x : f32 to f8E4M3FNUZ
  return %0 : f8E4M3FNUZ
}

// -----

func.func @wrong_machine() {
  // expected-error@+1 {{the 'amdgpu' dialect is not supported there}}
  amdgpu.lds_barrier
  return
}

// -----

func.func @only_moved(%x: f8E4M3FNUZ, %to: memref<f8E4M3FNUZ>) {
  memref.store %x, %to[] : memref<f8E4M3FNUZ>
  return
}
