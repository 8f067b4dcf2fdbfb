// torchlower module, format 1
module {
  func.func @main(%arg0: tensor<2x2xf32>, %arg1: tensor<2xf32>, %arg2: tensor<2xf32>) -> (tensor<2xf32>) {
    %0 = stablehlo.dot_general %arg2, %arg0, contracting_dims = [0] x [1] : (tensor<2xf32>, tensor<2x2xf32>) -> tensor<2xf32>
    %1 = stablehlo.add %0, %arg1 : tensor<2xf32>
    return %1 : tensor<2xf32>
  }
}

// torchlower description: {"target":"stablehlo","options":{"assertions":true,"narrow_f64":false},"functions":[{"name":"main","signature":{"arguments":[{"kind":"weight","name":"weight","dtype":"float32","shape":[2,2],"checkpoint_names":["weight"]},{"kind":"weight","name":"bias","dtype":"float32","shape":[2],"checkpoint_names":["bias"]},{"kind":"input","name":"input","dtype":"float32","shape":[2]}],"results":[{"kind":"output","name":"output","dtype":"float32","shape":[2]}],"inputs":[["input","leaf"]],"positional":["input"],"outputs":"leaf","requirements":[]},"tensors":{"weight":"weight","bias":"bias"},"argument_types":[{"dtype":"float32","shape":[2,2]},{"dtype":"float32","shape":[2]},{"dtype":"float32","shape":[2]}],"result_types":[{"dtype":"float32","shape":[2]}],"checks":"","failures":[]}],"values":{"file":"external-1.safetensors","checksum":"7f24685b"}}
// end of torchlower module
