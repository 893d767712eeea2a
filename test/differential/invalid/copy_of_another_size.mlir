// ERROR: dimension 0 must be the same on both sides
func.func @main(%x: memref<?xf32>, %to: memref<900xf32>) {
  memref.copy %x, %to : memref<?xf32> to memref<900xf32>
  return
}
