// torchlower module, format 1
module {
  func.func @main(%arg0: tensor<2x3xf32> {torchlower.name = "weight"}, %arg1: tensor<2xf32> {torchlower.name = "total"}, %arg2: tensor<3xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
    %3 = tensor.empty() : tensor<3xi1>
    %5 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]} ins(%arg2 : tensor<3xf32>) outs(%3 : tensor<3xi1>) {
    ^bb0(%0: f32, %4: i1):
      %1 = arith.constant 0.0e+00 : f32
      %2 = arith.cmpf oge, %0, %1 : f32
      linalg.yield %2 : i1
    } -> (tensor<3xi1>)
    %6 = arith.constant true
    %7 = tensor.empty() : tensor<i1>
    %8 = linalg.fill ins(%6 : i1) outs(%7 : tensor<i1>) -> tensor<i1>
    %12 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> ()>], iterator_types = ["reduction"]} ins(%5 : tensor<3xi1>) outs(%8 : tensor<i1>) {
    ^bb0(%10: i1, %9: i1):
      %11 = arith.andi %10, %9 : i1
      linalg.yield %11 : i1
    } -> (tensor<i1>)
    %13 = tensor.extract %12[] : tensor<i1>
    cf.assert %13, "x must not be negative"
    %14 = tensor.expand_shape %arg2 [[0, 1]] output_shape [1, 3] : tensor<3xf32> into tensor<1x3xf32>
    %15 = arith.constant 0.0e+00 : f32
    %16 = tensor.empty() : tensor<2x1xf32>
    %17 = linalg.fill ins(%15 : f32) outs(%16 : tensor<2x1xf32>) -> tensor<2x1xf32>
    %18 = linalg.matmul indexing_maps = [affine_map<(d0, d1, d2) -> (d0, d2)>, affine_map<(d0, d1, d2) -> (d1, d2)>, affine_map<(d0, d1, d2) -> (d0, d1)>] ins(%arg0, %14 : tensor<2x3xf32>, tensor<1x3xf32>) outs(%17 : tensor<2x1xf32>) -> tensor<2x1xf32>
    %19 = tensor.collapse_shape %18 [[0, 1]] : tensor<2x1xf32> into tensor<2xf32>
    %23 = tensor.empty() : tensor<2xf32>
    %25 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]} ins(%arg1, %19 : tensor<2xf32>, tensor<2xf32>) outs(%23 : tensor<2xf32>) {
    ^bb0(%20: f32, %21: f32, %24: f32):
      %22 = arith.addf %20, %21 : f32
      linalg.yield %22 : f32
    } -> (tensor<2xf32>)
    %29 = tensor.empty() : tensor<2xf32>
    %31 = linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>, affine_map<(d0) -> (d0)>], iterator_types = ["parallel"]} ins(%25 : tensor<2xf32>) outs(%29 : tensor<2xf32>) {
    ^bb0(%26: f32, %30: f32):
      %27 = arith.constant 2.0e+00 : f32
      %28 = arith.mulf %26, %27 : f32
      linalg.yield %28 : f32
    } -> (tensor<2xf32>)
    return %25, %31 : tensor<2xf32>, tensor<2xf32>
  }
}

// torchlower description: {"target":"linalg-on-tensors","options":{"assertions":true,"narrow_f64":false},"functions":[{"name":"main","signature":{"arguments":[{"kind":"weight","name":"weight","dtype":"float32","shape":[2,3],"checkpoint_names":["weight"]},{"kind":"state","name":"total","dtype":"float32","shape":[2],"checkpoint_names":["total"]},{"kind":"input","name":"x","dtype":"float32","shape":[3]}],"results":[{"kind":"state","name":"total","dtype":"float32","shape":[2]},{"kind":"output","name":"output","dtype":"float32","shape":[2]}],"inputs":[["x","leaf"]],"positional":["x"],"outputs":"leaf","requirements":[]},"tensors":{"weight":"weight","total":"total"},"argument_types":[{"dtype":"float32","shape":[2,3]},{"dtype":"float32","shape":[2]},{"dtype":"float32","shape":[3]}],"result_types":[{"dtype":"float32","shape":[2]},{"dtype":"float32","shape":[2]}],"checks":"","failures":[]}],"values":{"file":"linalg.safetensors","checksum":"0fdc6c24"}}
// end of torchlower module
