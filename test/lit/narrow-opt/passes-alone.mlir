// RUN: narrow-opt %s --narrow-lower-casts=target=gfx942 | FileCheck %s --check-prefixes=NAMED,CASTS
// RUN: narrow-opt %s --narrow-widen-arithmetic | FileCheck %s --check-prefixes=NAMED,WIDEN
// RUN: narrow-opt %s --narrow-outline-kernels | FileCheck %s --check-prefix=NAMED
// RUN: narrow-opt %s --narrow-bufferize | FileCheck %s --check-prefix=BUFFERS

!a = tensor<4x4xf8E4M3FNUZ>
!c = tensor<4x4xf32>

// NAMED: linalg.matmul
// CASTS: amdgpu.packed_trunc_2xfp8
// WIDEN: "narrow.convert"
// BUFFERS-NOT: tensor<
// BUFFERS: arith.truncf {{.*}} : f32 to f8E4M3FNUZ
func.func @named_matmul_then_cast(%a: !a, %c: !c) -> !a {
  %0 = linalg.matmul ins(%a, %a : !a, !a) outs(%c : !c) -> !c
  %1 = arith.truncf %0 : !c to !a
  return %1 : !a
}
