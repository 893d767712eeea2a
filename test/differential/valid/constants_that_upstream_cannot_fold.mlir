func.func @main() -> (f8E3M4, f4E2M1FN, f6E2M3FN) {
  %half = arith.constant 0.5 : f8E3M4
  %zero = arith.constant 0.0 : f4E2M1FN
  %nan = arith.constant 0x7FC00000 : f32
  %0 = math.floor %half : f8E3M4
  %1 = arith.divf %zero, %zero : f4E2M1FN
  %2 = arith.truncf %nan : f32 to f6E2M3FN
  return %0, %1, %2 : f8E3M4, f4E2M1FN, f6E2M3FN
}
