// RUN: narrow-opt %s --narrow-lower=target=x86-64 --verify-diagnostics

func.func @unknown_float(%x: f32) -> f8E8M0FNU {
  // expected-error@+1 {{cannot be lowered for x86-64: it computes on f8E8M0FNU}}
  %0 = arith.truncf %x : f32 to f8E8M0FNU
  return %0 : f8E8M0FNU
}
