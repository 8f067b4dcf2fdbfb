// torchlower module, format 1
module {
  func.func @main(%arg0: tensor<2xf32>, %arg1: tensor<?x2xf32>) -> (tensor<2xf32>, tensor<?x2xf32>, tensor<2xf32>) {
    %0 = stablehlo.get_dimension_size %arg1, dim = 0 : (tensor<?x2xf32>) -> tensor<i32>
    %1 = stablehlo.convert %0 : (tensor<i32>) -> tensor<i64>
    %2 = stablehlo.constant dense<8> : tensor<i64>
    %3 = stablehlo.compare LE, %1, %2 : (tensor<i64>, tensor<i64>) -> tensor<i1>
    stablehlo.custom_call @shape_assertion(%3, %1, %2) {error_message = "batch is above its range (requires batch <= 8); the two sides are {0} and {1}", has_side_effect = true} : (tensor<i1>, tensor<i64>, tensor<i64>) -> ()
    %4 = stablehlo.constant dense<[1.0e+00, 2.0e+00]> : tensor<2xf32>
    %5 = stablehlo.constant dense<0.0e+00> : tensor<f32>
    %6 = stablehlo.reduce(%arg1 init: %5) applies stablehlo.add across dimensions = [0] : (tensor<?x2xf32>, tensor<f32>) -> tensor<2xf32>
    %7 = stablehlo.add %arg0, %6 : tensor<2xf32>
    %8 = stablehlo.constant dense<2> : tensor<i64>
    %9 = stablehlo.reshape %1 : (tensor<i64>) -> tensor<1xi64>
    %10 = stablehlo.reshape %8 : (tensor<i64>) -> tensor<1xi64>
    %11 = stablehlo.concatenate %9, %10, dim = 0 : (tensor<1xi64>, tensor<1xi64>) -> tensor<2xi64>
    %12 = stablehlo.dynamic_broadcast_in_dim %4, %11, dims = [1] : (tensor<2xf32>, tensor<2xi64>) -> tensor<?x2xf32>
    %13 = stablehlo.multiply %arg1, %12 : tensor<?x2xf32>
    return %7, %13, %7 : tensor<2xf32>, tensor<?x2xf32>, tensor<2xf32>
  }
}

// torchlower description: {"target":"stablehlo","options":{"assertions":true,"narrow_f64":false},"functions":[{"name":"main","signature":{"arguments":[{"kind":"state","name":"total","dtype":"float32","shape":[2],"checkpoint_names":["total"]},{"kind":"input","name":"x","dtype":"float32","shape":[{"symbol":"batch","min":0,"max":8},2]}],"results":[{"kind":"state","name":"total","dtype":"float32","shape":[2]},{"kind":"output","name":"output['scaled']","dtype":"float32","shape":[{"symbol":"batch","min":0,"max":8},2]},{"kind":"output","name":"output['total']","dtype":"float32","shape":[2]}],"inputs":[["x","leaf"]],"positional":["x"],"outputs":{"class":"builtins.dict","context":{"list":["scaled","total"]},"keys":["scaled","total"],"children":["leaf","leaf"]},"requirements":[]},"tensors":{"total":"total"},"argument_types":[{"dtype":"float32","shape":[2]},{"dtype":"float32","shape":[{"symbol":"batch","min":0,"max":8},2]}],"result_types":[{"dtype":"float32","shape":[2]},{"dtype":"float32","shape":[{"symbol":"batch","min":0,"max":8},2]},{"dtype":"float32","shape":[2]}],"checks":"","failures":[]}],"values":{"embedded":"eAFzYICAaqWS/JLEHCWraqWUksqCVCUrJTdjIyUdpeKMRBAv2ihWRyklsSQxPj8trTi1pBgoZKBjEVtbqwAGDAwKjgwMCxwBSeYU9g=="}}
// end of torchlower module
