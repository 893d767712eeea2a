// RUN: narrow-opt %s --narrow-lower=target=gfx942 | FileCheck %s --check-prefix=GPU
// RUN: narrow-opt %s --narrow-lower=target=znver4 --narrow-to-llvm | FileCheck %s --check-prefix=CPU

// GPU-LABEL: func.func @linear
// GPU-COUNT-2: gpu.launch_func
// GPU-NOT: gpu.launch_func
// GPU-DAG: amdgpu.packed_trunc_2xfp8
// GPU-DAG: amdgpu.mfma
// CPU-DAG: llvm.func @linear
// CPU-DAG: dpbf16ps
func.func @linear(%x: tensor<64x128xf32>, %w: tensor<128x64xf8E4M3FNUZ>, %c: tensor<64x64xf32>) -> tensor<64x64xbf16> {
  %a = arith.truncf %x : tensor<64x128xf32> to tensor<64x128xf8E4M3FNUZ>
  %0 = linalg.matmul ins(%a, %w : tensor<64x128xf8E4M3FNUZ>, tensor<128x64xf8E4M3FNUZ>)
    outs(%c : tensor<64x64xf32>) -> tensor<64x64xf32>
  %1 = arith.truncf %0 : tensor<64x64xf32> to tensor<64x64xbf16>
  return %1 : tensor<64x64xbf16>
}
