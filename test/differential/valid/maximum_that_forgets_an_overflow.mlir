// A term past 240 makes the maximum NaN, which the next step drops: the order shows.
func.func @main(%x: tensor<9x33xf32>, %peaks: tensor<9xf8E4M3FNUZ>) -> tensor<9xf8E4M3FNUZ> {
  %scale = arith.constant 100.0 : f32
  %0 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%x : tensor<9x33xf32>) outs(%peaks : tensor<9xf8E4M3FNUZ>) {
  ^bb0(%element: f32, %peak: f8E4M3FNUZ):
    %1 = arith.mulf %element, %scale : f32
    %2 = arith.extf %peak : f8E4M3FNUZ to f32
    %3 = arith.maxnumf %2, %1 : f32
    %4 = arith.truncf %3 : f32 to f8E4M3FNUZ
    linalg.yield %4 : f8E4M3FNUZ
  } -> tensor<9xf8E4M3FNUZ>
  return %0 : tensor<9xf8E4M3FNUZ>
}
