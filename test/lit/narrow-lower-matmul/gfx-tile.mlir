// RUN: narrow-opt %s --split-input-file --narrow-lower-matmul="target=gfx942 tile=128x256x128:2x4" --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @fits
// CHECK: gpu.launch {{.*}} memref<12288xi32, #gpu.address_space<workgroup>>
func.func @fits(%a: memref<32x64xf8E4M3FNUZ>, %b: memref<64x32xf8E4M3FNUZ>, %c: memref<32x32xf32>) {
  linalg.matmul ins(%a, %b : memref<32x64xf8E4M3FNUZ>, memref<64x32xf8E4M3FNUZ>) outs(%c : memref<32x32xf32>)
  return
}

// -----

func.func @too_large(%a: memref<32x64xbf16>, %b: memref<64x32xbf16>, %c: memref<32x32xf32>) {
  // expected-error @below {{with bf16 operands it needs 98304 bytes of LDS, and gfx942 has 65536}}
  linalg.matmul ins(%a, %b : memref<32x64xbf16>, memref<64x32xbf16>) outs(%c : memref<32x32xf32>)
  return
}
