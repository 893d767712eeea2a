func.func @main(%x: tensor<?xi8>) -> tensor<?xf8E4M3FNUZ> {
  %0 = tensor.bitcast %x : tensor<?xi8> to tensor<?xf8E4M3FNUZ>
  return %0 : tensor<?xf8E4M3FNUZ>
}
