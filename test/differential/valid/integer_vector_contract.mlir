func.func @main(%x: memref<8xi8>, %start: i32) -> i32 {
  %c0 = arith.constant 0 : index
  %0 = vector.load %x[%c0] : memref<8xi8>, vector<8xi8>
  %1 = vector.contract {
    indexing_maps = [affine_map<(k) -> (k)>, affine_map<(k) -> (k)>, affine_map<(k) -> ()>],
    iterator_types = ["reduction"]
  } %0, %0, %start : vector<8xi8>, vector<8xi8> into i32
  return %1 : i32
}
