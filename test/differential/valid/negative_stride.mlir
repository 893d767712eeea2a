func.func @main(%x: memref<40xf32>, %to: memref<20xf32>) {
  %0 = memref.subview %x[39] [20] [-1] : memref<40xf32> to memref<20xf32, strided<[-1], offset: 39>>
  memref.copy %0, %to : memref<20xf32, strided<[-1], offset: 39>> to memref<20xf32>
  return
}
