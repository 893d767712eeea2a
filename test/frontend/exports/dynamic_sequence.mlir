#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map1 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map2 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
module {
  func.func @main(%arg0: tensor<?x3x?x16xbf16>) -> tensor<?x3x?x16xf32> {
    %c0_i64 = arith.constant 0 : i64
    %c1 = arith.constant 1 : index
    %c0 = arith.constant 0 : index
    %c2 = arith.constant 2 : index
    %c3_i64 = arith.constant 3 : i64
    %c16_i64 = arith.constant 16 : i64
    %c1_i64 = arith.constant 1 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %c48_i64 = arith.constant 48 : i64
    %cst_1 = arith.constant 4.000000e+00 : f32
    %dim = tensor.dim %arg0, %c0 : tensor<?x3x?x16xbf16>
    %0 = arith.index_cast %dim : index to i64
    %dim_2 = tensor.dim %arg0, %c2 : tensor<?x3x?x16xbf16>
    %1 = arith.index_cast %dim_2 : index to i64
    %2 = tensor.empty(%dim, %dim_2) : tensor<?x3x?x16xf32>
    %3 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%arg0 : tensor<?x3x?x16xbf16>) outs(%2 : tensor<?x3x?x16xf32>) {
    ^bb0(%in: bf16, %out: f32):
      %103 = arith.extf %in : bf16 to f32
      linalg.yield %103 : f32
    } -> tensor<?x3x?x16xf32>
    %4 = tensor.empty(%dim, %dim_2) : tensor<?x3x16x?xf32>
    %transposed = linalg.transpose ins(%3 : tensor<?x3x?x16xf32>) outs(%4 : tensor<?x3x16x?xf32>) permutation = [0, 1, 3, 2] 
    %5 = arith.muli %0, %c3_i64 : i64
    %6 = arith.cmpi sge, %0, %c0_i64 : i64
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    %7 = arith.cmpi sge, %1, %c0_i64 : i64
    cf.assert %7, "unimplemented: dynamic negative broadcast sizes"
    %8 = tensor.empty(%dim, %dim_2) : tensor<?x3x?x16xf32>
    %9 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%8 : tensor<?x3x?x16xf32>) {
    ^bb0(%out: f32):
      %103 = linalg.index 0 : index
      %104 = linalg.index 1 : index
      %105 = linalg.index 2 : index
      %106 = linalg.index 3 : index
      %107 = arith.cmpi eq, %dim, %c1 : index
      %108 = arith.select %107, %c0, %103 : index
      %109 = arith.cmpi eq, %dim_2, %c1 : index
      %110 = arith.select %109, %c0, %105 : index
      %extracted = tensor.extract %3[%108, %104, %110, %106] : tensor<?x3x?x16xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x3x?x16xf32>
    %10 = arith.cmpi slt, %5, %c0_i64 : i64
    %11 = arith.select %10, %c1_i64, %5 : i64
    %12 = arith.extui %10 : i1 to i64
    %13 = arith.muli %11, %1 : i64
    %14 = arith.addi %12, %c1_i64 : i64
    %15 = arith.cmpi slt, %1, %c0_i64 : i64
    %16 = arith.select %15, %11, %13 : i64
    %17 = arith.select %15, %14, %12 : i64
    %18 = arith.muli %16, %c16_i64 : i64
    %19 = arith.cmpi sle, %17, %c1_i64 : i64
    cf.assert %19, "must have at most one inferred (negative) dimension"
    %20 = arith.muli %5, %1 : i64
    %21 = arith.muli %20, %c16_i64 : i64
    %22 = arith.divsi %21, %18 : i64
    %23 = arith.select %10, %22, %5 : i64
    %24 = arith.select %15, %22, %1 : i64
    %from_elements = tensor.from_elements %23, %24, %c16_i64 : tensor<3xi64>
    %reshape = tensor.reshape %9(%from_elements) : (tensor<?x3x?x16xf32>, tensor<3xi64>) -> tensor<?x?x16xf32>
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %7, "unimplemented: dynamic negative broadcast sizes"
    %25 = tensor.empty(%dim, %dim_2) : tensor<?x3x16x?xf32>
    %26 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%25 : tensor<?x3x16x?xf32>) {
    ^bb0(%out: f32):
      %103 = linalg.index 0 : index
      %104 = linalg.index 1 : index
      %105 = linalg.index 2 : index
      %106 = linalg.index 3 : index
      %107 = arith.cmpi eq, %dim, %c1 : index
      %108 = arith.select %107, %c0, %103 : index
      %109 = arith.cmpi eq, %dim_2, %c1 : index
      %110 = arith.select %109, %c0, %106 : index
      %extracted = tensor.extract %transposed[%108, %104, %105, %110] : tensor<?x3x16x?xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x3x16x?xf32>
    %27 = arith.muli %11, %c16_i64 : i64
    %28 = arith.muli %27, %1 : i64
    %29 = arith.select %15, %27, %28 : i64
    cf.assert %19, "must have at most one inferred (negative) dimension"
    %30 = arith.muli %0, %c48_i64 : i64
    %31 = arith.muli %30, %1 : i64
    %32 = arith.divsi %31, %29 : i64
    %33 = arith.select %10, %32, %5 : i64
    %34 = arith.select %15, %32, %1 : i64
    %from_elements_3 = tensor.from_elements %33, %c16_i64, %34 : tensor<3xi64>
    %reshape_4 = tensor.reshape %26(%from_elements_3) : (tensor<?x3x16x?xf32>, tensor<3xi64>) -> tensor<?x16x?xf32>
    %35 = arith.index_cast %23 : i64 to index
    %36 = arith.index_cast %24 : i64 to index
    %37 = arith.index_cast %34 : i64 to index
    %38 = arith.cmpi eq, %23, %33 : i64
    cf.assert %38, "mismatching contracting dimension"
    %39 = tensor.empty(%35, %36, %37) : tensor<?x?x?xf32>
    %40 = linalg.fill ins(%cst : f32) outs(%39 : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
    %41 = linalg.batch_matmul ins(%reshape, %reshape_4 : tensor<?x?x16xf32>, tensor<?x16x?xf32>) outs(%40 : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
    %42 = arith.cmpi slt, %0, %c0_i64 : i64
    %43 = arith.select %42, %c1_i64, %0 : i64
    %44 = arith.extui %42 : i1 to i64
    %45 = arith.muli %43, %c3_i64 : i64
    %46 = arith.muli %45, %1 : i64
    %47 = arith.addi %44, %c1_i64 : i64
    %48 = arith.select %15, %45, %46 : i64
    %49 = arith.select %15, %47, %44 : i64
    %50 = arith.muli %48, %1 : i64
    %51 = arith.addi %49, %c1_i64 : i64
    %52 = arith.select %15, %45, %50 : i64
    %53 = arith.select %15, %51, %44 : i64
    %54 = arith.cmpi sle, %53, %c1_i64 : i64
    cf.assert %54, "must have at most one inferred (negative) dimension"
    %55 = arith.muli %23, %24 : i64
    %56 = arith.muli %55, %34 : i64
    %57 = arith.divsi %56, %52 : i64
    %58 = arith.select %42, %57, %0 : i64
    %59 = arith.select %15, %57, %1 : i64
    %from_elements_5 = tensor.from_elements %58, %c3_i64, %59, %59 : tensor<4xi64>
    %reshape_6 = tensor.reshape %41(%from_elements_5) : (tensor<?x?x?xf32>, tensor<4xi64>) -> tensor<?x3x?x?xf32>
    %60 = arith.index_cast %58 : i64 to index
    %61 = arith.index_cast %59 : i64 to index
    %62 = tensor.empty(%60, %61, %61) : tensor<?x3x?x?xf32>
    %63 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%reshape_6 : tensor<?x3x?x?xf32>) outs(%62 : tensor<?x3x?x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %103 = arith.divf %in, %cst_1 : f32
      linalg.yield %103 : f32
    } -> tensor<?x3x?x?xf32>
    %64 = tensor.empty(%60, %61) : tensor<?x3x?xi64>
    %65 = linalg.fill ins(%c0_i64 : i64) outs(%64 : tensor<?x3x?xi64>) -> tensor<?x3x?xi64>
    %66 = tensor.empty(%60, %61) : tensor<?x3x?xf32>
    %67 = linalg.fill ins(%cst_0 : f32) outs(%66 : tensor<?x3x?xf32>) -> tensor<?x3x?xf32>
    %68:2 = linalg.generic {indexing_maps = [#map, #map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%63 : tensor<?x3x?x?xf32>) outs(%67, %65 : tensor<?x3x?xf32>, tensor<?x3x?xi64>) {
    ^bb0(%in: f32, %out: f32, %out_11: i64):
      %103 = linalg.index 3 : index
      %104 = arith.index_cast %103 : index to i64
      %105 = arith.maximumf %in, %out : f32
      %106 = arith.cmpf ogt, %in, %out : f32
      %107 = arith.select %106, %104, %out_11 : i64
      linalg.yield %105, %107 : f32, i64
    } -> (tensor<?x3x?xf32>, tensor<?x3x?xi64>)
    %expanded = tensor.expand_shape %68#0 [[0], [1], [2, 3]] output_shape [%60, 3, %61, 1] : tensor<?x3x?xf32> into tensor<?x3x?x1xf32>
    %69 = linalg.generic {indexing_maps = [#map, #map2, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%63, %expanded : tensor<?x3x?x?xf32>, tensor<?x3x?x1xf32>) outs(%62 : tensor<?x3x?x?xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %103 = arith.subf %in, %in_11 : f32
      linalg.yield %103 : f32
    } -> tensor<?x3x?x?xf32>
    %70 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%69 : tensor<?x3x?x?xf32>) outs(%62 : tensor<?x3x?x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %103 = math.exp %in : f32
      linalg.yield %103 : f32
    } -> tensor<?x3x?x?xf32>
    %71 = tensor.empty(%60, %61) : tensor<?x3x?x1xf32>
    %72 = linalg.fill ins(%cst : f32) outs(%71 : tensor<?x3x?x1xf32>) -> tensor<?x3x?x1xf32>
    %73 = linalg.generic {indexing_maps = [#map, #map2], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%70 : tensor<?x3x?x?xf32>) outs(%72 : tensor<?x3x?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %103 = arith.addf %in, %out : f32
      linalg.yield %103 : f32
    } -> tensor<?x3x?x1xf32>
    %74 = linalg.generic {indexing_maps = [#map, #map2, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%70, %73 : tensor<?x3x?x?xf32>, tensor<?x3x?x1xf32>) outs(%62 : tensor<?x3x?x?xf32>) {
    ^bb0(%in: f32, %in_11: f32, %out: f32):
      %103 = arith.divf %in, %in_11 : f32
      linalg.yield %103 : f32
    } -> tensor<?x3x?x?xf32>
    %75 = tensor.empty(%60, %61, %61) : tensor<?x3x?x?xbf16>
    %76 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%74 : tensor<?x3x?x?xf32>) outs(%75 : tensor<?x3x?x?xbf16>) {
    ^bb0(%in: f32, %out: bf16):
      %103 = arith.truncf %in : f32 to bf16
      linalg.yield %103 : bf16
    } -> tensor<?x3x?x?xbf16>
    %77 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%76 : tensor<?x3x?x?xbf16>) outs(%62 : tensor<?x3x?x?xf32>) {
    ^bb0(%in: bf16, %out: f32):
      %103 = arith.extf %in : bf16 to f32
      linalg.yield %103 : f32
    } -> tensor<?x3x?x?xf32>
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %7, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %7, "unimplemented: dynamic negative broadcast sizes"
    %78 = tensor.empty(%dim, %dim_2, %dim_2) : tensor<?x3x?x?xf32>
    %79 = linalg.generic {indexing_maps = [#map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} outs(%78 : tensor<?x3x?x?xf32>) {
    ^bb0(%out: f32):
      %103 = linalg.index 0 : index
      %104 = linalg.index 1 : index
      %105 = linalg.index 2 : index
      %106 = linalg.index 3 : index
      %107 = arith.cmpi eq, %60, %c1 : index
      %108 = arith.select %107, %c0, %103 : index
      %109 = arith.cmpi eq, %61, %c1 : index
      %110 = arith.select %109, %c0, %105 : index
      %111 = arith.select %109, %c0, %106 : index
      %extracted = tensor.extract %77[%108, %104, %110, %111] : tensor<?x3x?x?xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x3x?x?xf32>
    %80 = arith.muli %16, %1 : i64
    %81 = arith.addi %17, %c1_i64 : i64
    %82 = arith.select %15, %11, %80 : i64
    %83 = arith.select %15, %81, %12 : i64
    %84 = arith.cmpi sle, %83, %c1_i64 : i64
    cf.assert %84, "must have at most one inferred (negative) dimension"
    %85 = arith.muli %20, %1 : i64
    %86 = arith.divsi %85, %82 : i64
    %87 = arith.select %10, %86, %5 : i64
    %88 = arith.select %15, %86, %1 : i64
    %from_elements_7 = tensor.from_elements %87, %88, %88 : tensor<3xi64>
    %reshape_8 = tensor.reshape %79(%from_elements_7) : (tensor<?x3x?x?xf32>, tensor<3xi64>) -> tensor<?x?x?xf32>
    cf.assert %6, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %7, "unimplemented: dynamic negative broadcast sizes"
    cf.assert %19, "must have at most one inferred (negative) dimension"
    %89 = arith.index_cast %87 : i64 to index
    %90 = arith.index_cast %88 : i64 to index
    %91 = arith.cmpi eq, %87, %23 : i64
    cf.assert %91, "mismatching contracting dimension"
    %92 = arith.cmpi eq, %88, %24 : i64
    cf.assert %92, "mismatching contracting dimension"
    %93 = tensor.empty(%89, %90) : tensor<?x?x16xf32>
    %94 = linalg.fill ins(%cst : f32) outs(%93 : tensor<?x?x16xf32>) -> tensor<?x?x16xf32>
    %95 = linalg.batch_matmul ins(%reshape_8, %reshape : tensor<?x?x?xf32>, tensor<?x?x16xf32>) outs(%94 : tensor<?x?x16xf32>) -> tensor<?x?x16xf32>
    %96 = arith.muli %48, %c16_i64 : i64
    %97 = arith.cmpi sle, %49, %c1_i64 : i64
    cf.assert %97, "must have at most one inferred (negative) dimension"
    %98 = arith.muli %87, %88 : i64
    %99 = arith.muli %98, %c16_i64 : i64
    %100 = arith.divsi %99, %96 : i64
    %101 = arith.select %42, %100, %0 : i64
    %102 = arith.select %15, %100, %1 : i64
    %from_elements_9 = tensor.from_elements %101, %c3_i64, %102, %c16_i64 : tensor<4xi64>
    %reshape_10 = tensor.reshape %95(%from_elements_9) : (tensor<?x?x16xf32>, tensor<4xi64>) -> tensor<?x3x?x16xf32>
    return %reshape_10 : tensor<?x3x?x16xf32>
  }
}
