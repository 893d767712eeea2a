// RUN: narrow-opt %s --narrow-expand-math --verify-diagnostics

func.func @wide_exponent(%x: f32, %n: i128) -> f32 {
  // expected-error @below {{has an exponent of 128 bits; at most 64 are supported}}
  %r = math.fpowi %x, %n : f32, i128
  return %r : f32
}
