// RUN: narrow-opt %s --split-input-file --narrow-lower-matmul="target=znver4 threads=1" --canonicalize | FileCheck %s --check-prefixes=CHECK,DOT
// RUN: narrow-opt %s --split-input-file --narrow-lower-matmul="target=x86-64-v3 threads=1" --canonicalize | FileCheck %s --check-prefixes=CHECK,FMA
// RUN: narrow-opt %s --split-input-file --narrow-lower-matmul="target=x86-64 threads=1" --canonicalize | FileCheck %s --check-prefixes=CHECK,SSE

// CHECK-LABEL: func.func @packed
// CHECK: %[[SCRATCH:.*]] = memref.alloc
// DOT: "narrow.convert"{{.*}} -> vector<64xbf16>
// DOT: llvm.x86.avx512bf16.dpbf16ps.512
// FMA: "narrow.convert"{{.*}} -> vector<32xf32>
// FMA: math.fma {{.*}} : vector<8xf32>
// SSE: arith.mulf {{.*}} : vector<4xf32>
// CHECK: memref.dealloc %[[SCRATCH]]
// CHECK-NOT: linalg.
func.func @packed(%a: memref<96x128xf8E4M3FNUZ>, %b: memref<128x64xf8E5M2FNUZ>, %c: memref<96x64xf32>) {
  linalg.matmul ins(%a, %b : memref<96x128xf8E4M3FNUZ>, memref<128x64xf8E5M2FNUZ>) outs(%c : memref<96x64xf32>)
  return
}

// -----

// bf16 does not hold f16.
// CHECK-LABEL: func.func @f16_takes_fma
// DOT-NOT: dpbf16ps
// DOT: math.fma {{.*}} : vector<16xf32>
// CHECK: memref.dealloc
func.func @f16_takes_fma(%a: memref<96x128xf16>, %b: memref<128x64xf16>, %c: memref<96x64xf32>) {
  linalg.matmul ins(%a, %b : memref<96x128xf16>, memref<128x64xf16>) outs(%c : memref<96x64xf32>)
  return
}

// -----

// CHECK-LABEL: func.func @no_rows
// CHECK-NEXT: return
func.func @no_rows(%a: memref<0x8xbf16>, %b: memref<8x8xbf16>, %c: memref<0x8xf32>) {
  linalg.matmul ins(%a, %b : memref<0x8xbf16>, memref<8x8xbf16>) outs(%c : memref<0x8xf32>)
  return
}
