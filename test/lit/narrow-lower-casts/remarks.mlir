// RUN: narrow-opt %s --narrow-lower-casts=target=gfx942 --verify-diagnostics -o %t

func.func @directed(%x: f32) -> f8E4M3FNUZ {
  // expected-remark@+1 {{is emulated: the instructions round only to nearest even}}
  %0 = arith.truncf %x toward_zero : f32 to f8E4M3FNUZ
  return %0 : f8E4M3FNUZ
}

func.func @other_family(%x: f8E4M3FN) -> f32 {
  // expected-remark@+1 {{gfx942 converts only f8E4M3FNUZ and f8E5M2FNUZ}}
  %0 = arith.extf %x : f8E4M3FN to f32
  return %0 : f32
}
