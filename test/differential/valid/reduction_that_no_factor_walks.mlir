func.func @main(%unread: tensor<33xbf16>, %a: tensor<bf16>, %c: tensor<bf16>) -> tensor<bf16> {
  %0 = linalg.generic {
    indexing_maps = [affine_map<(k) -> (k)>, affine_map<(k) -> ()>, affine_map<(k) -> ()>],
    iterator_types = ["reduction"]
  } ins(%unread, %a : tensor<33xbf16>, tensor<bf16>) outs(%c : tensor<bf16>) {
  ^bb0(%_: bf16, %x: bf16, %sum: bf16):
    %1 = arith.mulf %x, %x : bf16
    %2 = arith.addf %sum, %1 : bf16
    linalg.yield %2 : bf16
  } -> tensor<bf16>
  return %0 : tensor<bf16>
}
