func.func @main(%x: tensor<9x33xf32>, %rows: tensor<9xf32>, %columns: tensor<33xf32>) -> (tensor<9xf32>, tensor<33xf32>) {
  %0:2 = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (j)>],
    iterator_types = ["reduction", "reduction"]
  } ins(%x : tensor<9x33xf32>) outs(%rows, %columns : tensor<9xf32>, tensor<33xf32>) {
  ^bb0(%element: f32, %row: f32, %column: f32):
    %1 = arith.addf %element, %row : f32
    %2 = arith.addf %element, %column : f32
    linalg.yield %1, %2 : f32, f32
  } -> (tensor<9xf32>, tensor<33xf32>)
  return %0#0, %0#1 : tensor<9xf32>, tensor<33xf32>
}
