#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map1 = affine_map<()[s0] -> (s0 * 3)>
#map2 = affine_map<(d0) -> (d0)>
#map3 = affine_map<(d0, d1) -> (0, d1)>
#map4 = affine_map<(d0, d1) -> (d0, 0)>
#map5 = affine_map<(d0, d1) -> (d0, d1)>
#map6 = affine_map<(d0, d1, d2, d3) -> (d2, d3)>
#map7 = affine_map<(d0, d1, d2, d3) -> ()>
#map8 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map9 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
module {
  func.func @main(%arg0: tensor<?x3x17x16xbf16>, %arg1: tensor<?x3x17x16xbf16>, %arg2: tensor<?x3x17x16xbf16>) -> tensor<?x3x17x16xf32> {
    %c1_i64 = arith.constant 1 : i64
    %c0_i64 = arith.constant 0 : i64
    %c1 = arith.constant 1 : index
    %c0 = arith.constant 0 : index
    %c3 = arith.constant 3 : index
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %cst_1 = arith.constant dense<0xFF800000> : tensor<f32>
    %cst_2 = arith.constant dense<true> : tensor<17x17xi1>
    %cst_3 = arith.constant 4.000000e+00 : f32
    %dim = tensor.dim %arg2, %c0 : tensor<?x3x17x16xbf16>
    %0 = arith.index_cast %dim : index to i64
    %dim_4 = tensor.dim %arg0, %c0 : tensor<?x3x17x16xbf16>
    %1 = tensor.empty(%dim_4) : tensor<?x3x17x16xf32>
    %2 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg0 : tensor<?x3x17x16xbf16>) outs(%1 : tensor<?x3x17x16xf32>) {
    ^bb0(%in: bf16, %out: f32):
      %48 = arith.extf %in : bf16 to f32
      linalg.yield %48 : f32
    } -> tensor<?x3x17x16xf32>
    %dim_5 = tensor.dim %arg1, %c0 : tensor<?x3x17x16xbf16>
    %3 = tensor.empty(%dim_5) : tensor<?x3x17x16xf32>
    %4 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg1 : tensor<?x3x17x16xbf16>) outs(%3 : tensor<?x3x17x16xf32>) {
    ^bb0(%in: bf16, %out: f32):
      %48 = arith.extf %in : bf16 to f32
      linalg.yield %48 : f32
    } -> tensor<?x3x17x16xf32>
    %5 = tensor.empty(%dim_5) : tensor<?x3x16x17xf32>
    %transposed = linalg.transpose ins(%4 : tensor<?x3x17x16xf32>) outs(%5 : tensor<?x3x16x17xf32>) permutation = [0, 1, 3, 2] 
    %6 = arith.cmpi sge, %0, %c0_i64 : i64
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    %7 = tensor.empty(%dim) : tensor<?x3x17x16xf32>
    %8 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%7 : tensor<?x3x17x16xf32>) {
    ^bb0(%out: f32):
      %48 = linalg.index 0 : index
      %49 = linalg.index 1 : index
      %50 = linalg.index 2 : index
      %51 = linalg.index 3 : index
      %52 = arith.cmpi eq, %dim_4, %c1 : index
      %53 = arith.select %52, %c0, %48 : index
      %extracted = tensor.extract %2[%53, %49, %50, %51] : tensor<?x3x17x16xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x3x17x16xf32>
    %collapsed = tensor.collapse_shape %8 [[0, 1], [2], [3]] : tensor<?x3x17x16xf32> into tensor<?x17x16xf32>
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    %9 = tensor.empty(%dim) : tensor<?x3x16x17xf32>
    %10 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%9 : tensor<?x3x16x17xf32>) {
    ^bb0(%out: f32):
      %48 = linalg.index 0 : index
      %49 = linalg.index 1 : index
      %50 = linalg.index 2 : index
      %51 = linalg.index 3 : index
      %52 = arith.cmpi eq, %dim_5, %c1 : index
      %53 = arith.select %52, %c0, %48 : index
      %extracted = tensor.extract %transposed[%53, %49, %50, %51] : tensor<?x3x16x17xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x3x16x17xf32>
    %collapsed_6 = tensor.collapse_shape %10 [[0, 1], [2], [3]] : tensor<?x3x16x17xf32> into tensor<?x16x17xf32>
    %11 = affine.apply #map1()[%dim]
    %12 = tensor.empty(%11) : tensor<?x17x17xf32>
    %13 = linalg.fill ins(%cst : f32) outs(%12 : tensor<?x17x17xf32>) -> tensor<?x17x17xf32>
    %14 = linalg.batch_matmul ins(%collapsed, %collapsed_6 : tensor<?x17x16xf32>, tensor<?x16x17xf32>) outs(%13 : tensor<?x17x17xf32>) -> tensor<?x17x17xf32>
    %15 = arith.divsi %11, %c3 : index
    %expanded = tensor.expand_shape %14 [[0, 1], [2], [3]] output_shape [%15, 3, 17, 17] : tensor<?x17x17xf32> into tensor<?x3x17x17xf32>
    %16 = tensor.empty(%15) : tensor<?x3x17x17xf32>
    %17 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded : tensor<?x3x17x17xf32>) outs(%16 : tensor<?x3x17x17xf32>) {
    ^bb0(%in: f32, %out: f32):
      %48 = arith.divf %in, %cst_3 : f32
      linalg.yield %48 : f32
    } -> tensor<?x3x17x17xf32>
    %18 = tensor.empty() : tensor<17xi64>
    %19 = linalg.generic {indexing_maps = [#map2], iterator_types = ["parallel"]} outs(%18 : tensor<17xi64>) {
    ^bb0(%out: i64):
      %48 = linalg.index 0 : index
      %49 = arith.index_cast %48 : index to i64
      linalg.yield %49 : i64
    } -> tensor<17xi64>
    %expanded_7 = tensor.expand_shape %19 [[0, 1]] output_shape [1, 17] : tensor<17xi64> into tensor<1x17xi64>
    %expanded_8 = tensor.expand_shape %19 [[0, 1]] output_shape [17, 1] : tensor<17xi64> into tensor<17x1xi64>
    %20 = tensor.empty() : tensor<17x17xi64>
    %21 = linalg.generic {indexing_maps = [#map3, #map4, #map5], iterator_types = ["parallel", "parallel"]} ins(%expanded_7, %expanded_8 : tensor<1x17xi64>, tensor<17x1xi64>) outs(%20 : tensor<17x17xi64>) {
    ^bb0(%in: i64, %in_13: i64, %out: i64):
      %48 = arith.subi %in, %in_13 : i64
      linalg.yield %48 : i64
    } -> tensor<17x17xi64>
    %22 = tensor.empty() : tensor<17x17xi1>
    %23 = linalg.generic {indexing_maps = [#map5, #map5], iterator_types = ["parallel", "parallel"]} ins(%21 : tensor<17x17xi64>) outs(%22 : tensor<17x17xi1>) {
    ^bb0(%in: i64, %out: i1):
      %48 = arith.cmpi sge, %in, %c1_i64 : i64
      linalg.yield %48 : i1
    } -> tensor<17x17xi1>
    %24 = linalg.generic {indexing_maps = [#map5, #map5, #map5], iterator_types = ["parallel", "parallel"]} ins(%23, %cst_2 : tensor<17x17xi1>, tensor<17x17xi1>) outs(%22 : tensor<17x17xi1>) {
    ^bb0(%in: i1, %in_13: i1, %out: i1):
      %48 = arith.andi %in, %in_13 : i1
      linalg.yield %48 : i1
    } -> tensor<17x17xi1>
    %25 = linalg.generic {indexing_maps = [#map6, #map7, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%24, %cst_1, %17 : tensor<17x17xi1>, tensor<f32>, tensor<?x3x17x17xf32>) outs(%16 : tensor<?x3x17x17xf32>) {
    ^bb0(%in: i1, %in_13: f32, %in_14: f32, %out: f32):
      %48 = arith.select %in, %in_13, %in_14 : f32
      linalg.yield %48 : f32
    } -> tensor<?x3x17x17xf32>
    %26 = tensor.empty(%15) : tensor<?x3x17xi64>
    %27 = linalg.fill ins(%c0_i64 : i64) outs(%26 : tensor<?x3x17xi64>) -> tensor<?x3x17xi64>
    %28 = tensor.empty(%15) : tensor<?x3x17xf32>
    %29 = linalg.fill ins(%cst_0 : f32) outs(%28 : tensor<?x3x17xf32>) -> tensor<?x3x17xf32>
    %30:2 = linalg.generic {indexing_maps = [#map, #map8, #map8], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%25 : tensor<?x3x17x17xf32>) outs(%29, %27 : tensor<?x3x17xf32>, tensor<?x3x17xi64>) {
    ^bb0(%in: f32, %out: f32, %out_13: i64):
      %48 = linalg.index 3 : index
      %49 = arith.index_cast %48 : index to i64
      %50 = arith.maximumf %in, %out : f32
      %51 = arith.cmpf ogt, %in, %out : f32
      %52 = arith.select %51, %49, %out_13 : i64
      linalg.yield %50, %52 : f32, i64
    } -> (tensor<?x3x17xf32>, tensor<?x3x17xi64>)
    %expanded_9 = tensor.expand_shape %30#0 [[0], [1], [2, 3]] output_shape [%15, 3, 17, 1] : tensor<?x3x17xf32> into tensor<?x3x17x1xf32>
    %31 = linalg.generic {indexing_maps = [#map, #map9, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%25, %expanded_9 : tensor<?x3x17x17xf32>, tensor<?x3x17x1xf32>) outs(%16 : tensor<?x3x17x17xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %48 = arith.subf %in, %in_13 : f32
      linalg.yield %48 : f32
    } -> tensor<?x3x17x17xf32>
    %32 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%31 : tensor<?x3x17x17xf32>) outs(%16 : tensor<?x3x17x17xf32>) {
    ^bb0(%in: f32, %out: f32):
      %48 = math.exp %in : f32
      linalg.yield %48 : f32
    } -> tensor<?x3x17x17xf32>
    %33 = tensor.empty(%15) : tensor<?x3x17x1xf32>
    %34 = linalg.fill ins(%cst : f32) outs(%33 : tensor<?x3x17x1xf32>) -> tensor<?x3x17x1xf32>
    %35 = linalg.generic {indexing_maps = [#map, #map9], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%32 : tensor<?x3x17x17xf32>) outs(%34 : tensor<?x3x17x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %48 = arith.addf %in, %out : f32
      linalg.yield %48 : f32
    } -> tensor<?x3x17x1xf32>
    %36 = linalg.generic {indexing_maps = [#map, #map9, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%32, %35 : tensor<?x3x17x17xf32>, tensor<?x3x17x1xf32>) outs(%16 : tensor<?x3x17x17xf32>) {
    ^bb0(%in: f32, %in_13: f32, %out: f32):
      %48 = arith.divf %in, %in_13 : f32
      linalg.yield %48 : f32
    } -> tensor<?x3x17x17xf32>
    %37 = tensor.empty(%15) : tensor<?x3x17x17xbf16>
    %38 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%36 : tensor<?x3x17x17xf32>) outs(%37 : tensor<?x3x17x17xbf16>) {
    ^bb0(%in: f32, %out: bf16):
      %48 = arith.truncf %in : f32 to bf16
      linalg.yield %48 : bf16
    } -> tensor<?x3x17x17xbf16>
    %39 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%38 : tensor<?x3x17x17xbf16>) outs(%16 : tensor<?x3x17x17xf32>) {
    ^bb0(%in: bf16, %out: f32):
      %48 = arith.extf %in : bf16 to f32
      linalg.yield %48 : f32
    } -> tensor<?x3x17x17xf32>
    %40 = tensor.empty(%dim) : tensor<?x3x17x16xf32>
    %41 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg2 : tensor<?x3x17x16xbf16>) outs(%40 : tensor<?x3x17x16xf32>) {
    ^bb0(%in: bf16, %out: f32):
      %48 = arith.extf %in : bf16 to f32
      linalg.yield %48 : f32
    } -> tensor<?x3x17x16xf32>
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    %42 = tensor.empty(%dim) : tensor<?x3x17x17xf32>
    %43 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%42 : tensor<?x3x17x17xf32>) {
    ^bb0(%out: f32):
      %48 = linalg.index 0 : index
      %49 = linalg.index 1 : index
      %50 = linalg.index 2 : index
      %51 = linalg.index 3 : index
      %52 = arith.cmpi eq, %15, %c1 : index
      %53 = arith.select %52, %c0, %48 : index
      %extracted = tensor.extract %39[%53, %49, %50, %51] : tensor<?x3x17x17xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x3x17x17xf32>
    %collapsed_10 = tensor.collapse_shape %43 [[0, 1], [2], [3]] : tensor<?x3x17x17xf32> into tensor<?x17x17xf32>
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    %44 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%7 : tensor<?x3x17x16xf32>) {
    ^bb0(%out: f32):
      %48 = linalg.index 0 : index
      %49 = linalg.index 1 : index
      %50 = linalg.index 2 : index
      %51 = linalg.index 3 : index
      %52 = arith.cmpi eq, %dim, %c1 : index
      %53 = arith.select %52, %c0, %48 : index
      %extracted = tensor.extract %41[%53, %49, %50, %51] : tensor<?x3x17x16xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x3x17x16xf32>
    %collapsed_11 = tensor.collapse_shape %44 [[0, 1], [2], [3]] : tensor<?x3x17x16xf32> into tensor<?x17x16xf32>
    %45 = tensor.empty(%11) : tensor<?x17x16xf32>
    %46 = linalg.fill ins(%cst : f32) outs(%45 : tensor<?x17x16xf32>) -> tensor<?x17x16xf32>
    %47 = linalg.batch_matmul ins(%collapsed_10, %collapsed_11 : tensor<?x17x17xf32>, tensor<?x17x16xf32>) outs(%46 : tensor<?x17x16xf32>) -> tensor<?x17x16xf32>
    %expanded_12 = tensor.expand_shape %47 [[0, 1], [2], [3]] output_shape [%15, 3, 17, 16] : tensor<?x17x16xf32> into tensor<?x3x17x16xf32>
    return %expanded_12 : tensor<?x3x17x16xf32>
  }
}
