// RUN: narrow-opt %s --split-input-file --narrow-to-rocdl=target=gfx942 | FileCheck %s

// The static memref is an address. The other adds its offset and stride, but not its unread size.
// CHECK-LABEL: llvm.func @lean_arguments
// CHECK-SAME: (%arg0: !llvm.ptr, %arg1: !llvm.ptr, %arg2: i64, %arg3: i64)
// CHECK-SAME: rocdl.flat_work_group_size = "128,128"
gpu.module @kernels {
  gpu.func @lean_arguments(%a: memref<128xbf16>, %unused: f32,
                           %b: memref<?xbf16, strided<[?], offset: ?>>) kernel
      attributes {known_block_size = array<i32: 128, 1, 1>} {
    %t = gpu.thread_id x
    %x = memref.load %a[%t] : memref<128xbf16>
    memref.store %x, %b[%t] : memref<?xbf16, strided<[?], offset: ?>>
    gpu.return
  }
}

// -----

// CHECK-LABEL: llvm.func @open_block_size
// CHECK-SAME: rocdl.flat_work_group_size = "1,1024"
// CHECK: llvm.amdgcn.implicitarg.ptr
// CHECK: llvm.intr.trap
gpu.module @kernels {
  gpu.func @open_block_size(%n: index) kernel {
    %threads = gpu.block_dim x
    %fits = arith.cmpi ule, %n, %threads : index
    cf.assert %fits, "too few threads"
    gpu.return
  }
}

// -----

// CHECK-LABEL: llvm.func @mfma_from_lds
// CHECK: llvm.load {{.*}} !llvm.ptr<3> -> vector<8xi8>
// CHECK: rocdl.mfma.f32.16x16x32.fp8.fp8
!tile = memref<512xf8E4M3FNUZ, #gpu.address_space<workgroup>>
gpu.module @kernels {
  gpu.func @mfma_from_lds(%out: memref<4xf32>, %c: vector<4xf32>) workgroup(%tile : !tile) kernel {
    %t = gpu.thread_id x
    %a = vector.load %tile[%t] : !tile, vector<8xf8E4M3FNUZ>
    %d = amdgpu.mfma 16x16x32 %a * %a + %c blgp = none
        : vector<8xf8E4M3FNUZ>, vector<8xf8E4M3FNUZ>, vector<4xf32>
    vector.store %d, %out[%t] : memref<4xf32>, vector<4xf32>
    gpu.return
  }
}
