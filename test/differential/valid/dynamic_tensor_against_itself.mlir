func.func @main(%x: tensor<?xi32>) -> (tensor<?xi32>, tensor<?xi1>) {
  %0 = arith.xori %x, %x : tensor<?xi32>
  %1 = arith.cmpi slt, %x, %x : tensor<?xi32>
  return %0, %1 : tensor<?xi32>, tensor<?xi1>
}
