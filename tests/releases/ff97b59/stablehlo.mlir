// torchlower module, format 1
module {
  func.func @main(%arg0: tensor<2x3xf32> {torchlower.name = "weight"}, %arg1: tensor<2xf32> {torchlower.name = "total"}, %arg2: tensor<3xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
    %0 = stablehlo.constant dense<0.0e+00> : tensor<f32>
    %1 = stablehlo.broadcast_in_dim %0, dims = [] : (tensor<f32>) -> tensor<3xf32>
    %2 = stablehlo.compare GE, %arg2, %1 : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xi1>
    %3 = stablehlo.constant dense<true> : tensor<i1>
    %4 = stablehlo.reduce(%2 init: %3) applies stablehlo.and across dimensions = [0] : (tensor<3xi1>, tensor<i1>) -> tensor<i1>
    %5 = stablehlo.dot_general %arg0, %arg2, contracting_dims = [1] x [0] : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2xf32>
    %6 = stablehlo.add %arg1, %5 : tensor<2xf32>
    %7 = stablehlo.constant dense<2.0e+00> : tensor<f32>
    %8 = stablehlo.broadcast_in_dim %7, dims = [] : (tensor<f32>) -> tensor<2xf32>
    %9 = stablehlo.multiply %6, %8 : tensor<2xf32>
    return %6, %9 : tensor<2xf32>, tensor<2xf32>
  }
}

// torchlower description: {"target":"stablehlo","options":{"assertions":true,"narrow_f64":false},"functions":[{"name":"main","signature":{"arguments":[{"kind":"weight","name":"weight","dtype":"float32","shape":[2,3],"checkpoint_names":["weight"]},{"kind":"state","name":"total","dtype":"float32","shape":[2],"checkpoint_names":["total"]},{"kind":"input","name":"x","dtype":"float32","shape":[3]}],"results":[{"kind":"state","name":"total","dtype":"float32","shape":[2]},{"kind":"output","name":"output","dtype":"float32","shape":[2]}],"inputs":[["x","leaf"]],"positional":["x"],"outputs":"leaf","requirements":[]},"tensors":{"weight":"weight","total":"total"},"argument_types":[{"dtype":"float32","shape":[2,3]},{"dtype":"float32","shape":[2]},{"dtype":"float32","shape":[3]}],"result_types":[{"dtype":"float32","shape":[2]},{"dtype":"float32","shape":[2]}],"checks":"module {\n  func.func @main(%arg0: tensor<2x3xf32>, %arg1: tensor<2xf32>, %arg2: tensor<3xf32>) -> (tensor<i64>) {\n    %0 = stablehlo.constant dense<0> : tensor<i64>\n    %1 = stablehlo.constant dense<0.0e+00> : tensor<f32>\n    %2 = stablehlo.broadcast_in_dim %1, dims = [] : (tensor<f32>) -> tensor<3xf32>\n    %3 = stablehlo.compare GE, %arg2, %2 : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xi1>\n    %4 = stablehlo.constant dense<true> : tensor<i1>\n    %5 = stablehlo.reduce(%3 init: %4) applies stablehlo.and across dimensions = [0] : (tensor<3xi1>, tensor<i1>) -> tensor<i1>\n    %6 = stablehlo.constant dense<1> : tensor<i64>\n    %7 = stablehlo.select %5, %0, %6 : (tensor<i1>, tensor<i64>, tensor<i64>) -> tensor<i64>\n    return %7 : tensor<i64>\n  }\n}\n","failures":["x must not be negative"]}],"values":{"file":"stablehlo.safetensors","checksum":"0fdc6c24"}}
// end of torchlower module
