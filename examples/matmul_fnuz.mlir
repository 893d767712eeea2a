// A linear layer in fp8: the activations are rounded to f8E4M3FNUZ, multiplied by weights that
// are stored [N, K] in that format, summed in f32, and rounded to bf16.
func.func @linear(%x: tensor<256x256xf32>, %weights: tensor<256x256xf8E4M3FNUZ>)
    -> tensor<256x256xbf16> {
  %x8 = arith.truncf %x : tensor<256x256xf32> to tensor<256x256xf8E4M3FNUZ>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<256x256xf32>
  %init = linalg.fill ins(%zero : f32) outs(%empty : tensor<256x256xf32>) -> tensor<256x256xf32>
  %sum = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>,
                       affine_map<(m, n, k) -> (n, k)>,
                       affine_map<(m, n, k) -> (m, n)>]
      ins(%x8, %weights : tensor<256x256xf8E4M3FNUZ>, tensor<256x256xf8E4M3FNUZ>)
      outs(%init : tensor<256x256xf32>) -> tensor<256x256xf32>
  %y = arith.truncf %sum : tensor<256x256xf32> to tensor<256x256xbf16>
  return %y : tensor<256x256xbf16>
}
