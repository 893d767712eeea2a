func.func @main(%a: tensor<9x33xbf16>, %c: tensor<9x1xbf16>) -> tensor<9x1xbf16> {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(m, k) -> (m, k)>, affine_map<(m, k) -> (m, 0)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%a : tensor<9x33xbf16>) outs(%c : tensor<9x1xbf16>) {
  ^bb0(%x: bf16, %sum: bf16):
    %1 = arith.mulf %x, %x : bf16
    %2 = arith.addf %sum, %1 : bf16
    linalg.yield %2 : bf16
  } -> tensor<9x1xbf16>
  return %0 : tensor<9x1xbf16>
}
