// RUN: narrow-opt %s --narrow-bufferize --verify-diagnostics

func.func @tosa(%x: tensor<3xf32>) -> tensor<3xf32> {
  // expected-error@+1 {{'tosa.abs' op has no lowering from tensors to memrefs; convert TOSA first}}
  %0 = tosa.abs %x : (tensor<3xf32>) -> tensor<3xf32>
  return %0 : tensor<3xf32>
}
