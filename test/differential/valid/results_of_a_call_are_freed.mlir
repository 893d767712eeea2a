// The deallocation's table of flags is filled with zeros, which LLVM makes a call of calloc.
func.func private @three(%x: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>, tensor<?xf32>) {
  %0 = arith.negf %x : tensor<?xf32>
  return %x, %0, %0 : tensor<?xf32>, tensor<?xf32>, tensor<?xf32>
}
func.func @main(%x: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>, tensor<?xf32>) {
  %0:3 = call @three(%x) : (tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>, tensor<?xf32>)
  %1 = arith.negf %0#0 : tensor<?xf32>
  return %x, %1, %x : tensor<?xf32>, tensor<?xf32>, tensor<?xf32>
}
