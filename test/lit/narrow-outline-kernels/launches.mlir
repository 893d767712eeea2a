// RUN: narrow-opt %s --split-input-file --narrow-outline-kernels | FileCheck %s

// CHECK-LABEL: func.func @"two kernels"
// CHECK: gpu.launch_func @kernels::@two_kernels_gemm {{.*}} args(%arg0 : memref<?xf32>)
// CHECK: gpu.launch_func @kernels::@two_kernels_gemm_1
// CHECK: gpu.module @kernels
// CHECK: gpu.func @two_kernels_gemm(%{{.*}}: memref<?xf32>) kernel
// CHECK-SAME: known_block_size = array<i32: 64, 1, 1>
// CHECK-SAME: rocdl.waves_per_eu = 2
// CHECK: arith.constant 1.5
// CHECK: gpu.func @two_kernels_gemm_1()
// CHECK-NOT: gpu.module
func.func @"two kernels"(%a: memref<?xf32>, %n: index) {
  %c1 = arith.constant 1 : index
  %c64 = arith.constant 64 : index
  %value = arith.constant 1.5 : f32
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %n, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c64, %sy = %c1, %sz = %c1) {
    memref.store %value, %a[%tx] : memref<?xf32>
    gpu.terminator
  } {narrow.kernel_name = "gemm", rocdl.waves_per_eu = 2 : i32}
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %n, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c64, %sy = %c1, %sz = %c1) {
    gpu.terminator
  } {narrow.kernel_name = "gemm"}
  return
}

// -----

// CHECK-LABEL: func.func @merged_modules
// CHECK: gpu.launch_func @first::@work blocks
// CHECK: gpu.launch_func @first::@work_1 blocks
// CHECK: gpu.module @first
// CHECK: gpu.func @work()
// CHECK-NOT: gpu.module
// CHECK: gpu.func @work_1(%{{.*}}: index)
module attributes {gpu.container_module} {
  gpu.module @first {
    gpu.func @work() kernel { gpu.return }
  }
  gpu.module @second {
    gpu.func @work(%n: index) kernel { gpu.return }
  }
  func.func @merged_modules(%n: index) {
    gpu.launch_func @first::@work blocks in (%n, %n, %n) threads in (%n, %n, %n)
    gpu.launch_func @second::@work blocks in (%n, %n, %n) threads in (%n, %n, %n) args(%n : index)
    return
  }
}

// -----

// CHECK-LABEL: memref.global "private" @table
// CHECK-NOT: @square
// CHECK: %[[TABLE:.*]] = memref.get_global @table
// CHECK: gpu.launch_func {{.*}} args(%[[TABLE]] : memref<4xf32>)
// CHECK: gpu.module
// CHECK-NOT: memref.global
// CHECK: func.func private @square
// CHECK: gpu.func @device_function_kernel
// CHECK: call @square
memref.global "private" @table : memref<4xf32> = dense<2.0>
func.func private @square(%x: f32) -> f32 {
  %y = arith.mulf %x, %x : f32
  return %y : f32
}
func.func @device_function(%n: index) {
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %n, %gy = %n, %gz = %n)
             threads(%tx, %ty, %tz) in (%sx = %n, %sy = %n, %sz = %n) {
    %table = memref.get_global @table : memref<4xf32>
    %x = memref.load %table[%tx] : memref<4xf32>
    %y = func.call @square(%x) : (f32) -> f32
    memref.store %y, %table[%tx] : memref<4xf32>
    gpu.terminator
  }
  return
}
