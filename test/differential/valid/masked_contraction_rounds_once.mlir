func.func @main(%a: tensor<9x333xbf16>, %b: tensor<333xbf16>, %c: tensor<9xbf16>) -> tensor<9xbf16> {
  %zero = arith.constant 0.0 : bf16
  %0 = linalg.generic {
    indexing_maps = [affine_map<(m, k) -> (m, k)>, affine_map<(m, k) -> (k)>, affine_map<(m, k) -> (m)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%a, %b : tensor<9x333xbf16>, tensor<333xbf16>) outs(%c : tensor<9xbf16>) {
  ^bb0(%x: bf16, %y: bf16, %sum: bf16):
    %m = linalg.index 0 : index
    %k = linalg.index 1 : index
    %above = arith.cmpi uge, %k, %m : index
    %kept = arith.select %above, %y, %zero : bf16
    %1 = arith.mulf %x, %kept : bf16
    %2 = arith.addf %sum, %1 : bf16
    linalg.yield %2 : bf16
  } -> tensor<9xbf16>
  return %0 : tensor<9xbf16>
}
