// RUN: narrow-opt %s --split-input-file --narrow-outline-kernels --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @integers_and_read_backs_stay
// CHECK: memref.load
// CHECK-NEXT: arith.muli
// CHECK-NEXT: memref.alloc
// CHECK-NOT: gpu.module
func.func @integers_and_read_backs_stay(%count: memref<index>, %n: index) -> memref<?xf32> {
  %rows = memref.load %count[] : memref<index>
  %size = arith.muli %rows, %n : index
  %buffer = memref.alloc(%size) : memref<?xf32>
  return %buffer : memref<?xf32>
}

// -----

// CHECK-LABEL: func.func @one_run_across_host_work
// CHECK: arith.addi
// CHECK: %[[CELL:.*]] = memref.alloc() {{.*}} : memref<f32>
// CHECK-NEXT: gpu.launch_func @kernels::@one_run_across_host_work_serial
// CHECK-NEXT: %[[SCALE:.*]] = memref.load %[[CELL]][]
// CHECK-NEXT: memref.dealloc %arg0
// CHECK-NEXT: memref.dealloc %[[CELL]]
// CHECK-NEXT: return %[[SCALE]]
// CHECK: gpu.func
// CHECK-SAME: known_block_size = array<i32: 1, 1, 1>
// CHECK: memref.load
// CHECK-NEXT: arith.divf
// CHECK-NEXT: memref.store
func.func @one_run_across_host_work(%amax: memref<f32>, %n: index) -> (f32, index) {
  // expected-remark @below {{'memref.load' runs on one GPU thread}}
  %x = memref.load %amax[] : memref<f32>
  memref.dealloc %amax : memref<f32>
  %twice = arith.addi %n, %n : index
  %limit = arith.constant 240.0 : f32
  %scale = arith.divf %limit, %x : f32
  return %scale, %twice : f32, index
}

// -----

// CHECK-LABEL: func.func @a_later_kernel_loads_the_value_itself
// CHECK: %[[CELL:.*]] = memref.alloc()
// CHECK-NEXT: gpu.launch_func {{.*}}_serial {{.*}} %[[CELL]] : memref<f32>
// CHECK-NEXT: gpu.launch_func {{.*}}_kernel {{.*}} args(%[[CELL]] : memref<f32>
func.func @a_later_kernel_loads_the_value_itself(%x: f32, %a: memref<?xf32>, %n: index) {
  // expected-remark @below {{'arith.negf' runs on one GPU thread}}
  %y = arith.negf %x : f32
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %n, %gy = %n, %gz = %n)
             threads(%tx, %ty, %tz) in (%sx = %n, %sy = %n, %sz = %n) {
    memref.store %y, %a[%tx] : memref<?xf32>
    gpu.terminator
  }
  return
}

// -----

// CHECK-LABEL: func.func @a_whole_loop
// CHECK-NOT: scf.for
// CHECK: gpu.func @a_whole_loop_serial
// CHECK: scf.for
func.func @a_whole_loop(%a: memref<?xi32>, %x: i32, %start: index, %stop: index, %step: index) {
  // expected-remark @below {{'scf.for' runs on one GPU thread}}
  scf.for %i = %start to %stop step %step {
    memref.store %x, %a[%i] : memref<?xi32>
  }
  return
}

// -----

memref.global "private" @state : memref<f32> = dense<0.0>
func.func private @reset(%x: f32) {
  // expected-error @below {{cannot be in @reset, which a kernel calls}}
  %state = memref.get_global @state : memref<f32>
  memref.store %x, %state[] : memref<f32>
  return
}
func.func @global_in_a_device_function(%x: f32, %n: index) {
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %n, %gy = %n, %gz = %n)
             threads(%tx, %ty, %tz) in (%sx = %n, %sy = %n, %sz = %n) {
    func.call @reset(%x) : (f32) -> ()
    gpu.terminator
  }
  return
}
