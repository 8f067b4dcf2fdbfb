// torchlower module, format 1
module attributes {torchlower.tosa_extensions = []} {
  func.func @main(%0: tensor<2x3xf32> {torchlower.name = "weight"}, %1: tensor<2xf32> {torchlower.name = "total"}, %2: tensor<3xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
    %3 = "tosa.const"() {values = dense<0.0e+00> : tensor<1xf32>} : () -> (tensor<1xf32>)
    %4 = "tosa.greater_equal"(%2, %3) : (tensor<3xf32>, tensor<1xf32>) -> (tensor<3xi1>)
    %5 = "tosa.reduce_all"(%4) {axis = 0 : i32} : (tensor<3xi1>) -> (tensor<1xi1>)
    %6 = "tosa.const_shape"() {values = dense<> : tensor<0xindex>} : () -> (!tosa.shape<0>)
    %7 = "tosa.reshape"(%5, %6) : (tensor<1xi1>, !tosa.shape<0>) -> (tensor<i1>)
    %8 = "tosa.const"() {values = dense<0> : tensor<i32>} : () -> (tensor<i32>)
    %9 = "tosa.const"() {values = dense<2147483647> : tensor<i32>} : () -> (tensor<i32>)
    %10 = "tosa.const"() {values = dense<1370340720> : tensor<i32>} : () -> (tensor<i32>)
    %11 = "tosa.select"(%7, %8, %9) : (tensor<i1>, tensor<i32>, tensor<i32>) -> (tensor<i32>)
    %12 = "tosa.add"(%11, %10) {torchlower.check = "x must not be negative", torchlower.code = 1370340720} : (tensor<i32>, tensor<i32>) -> (tensor<i32>)
    %13 = "tosa.const_shape"() {values = dense<[1, 2, 3]> : tensor<3xindex>} : () -> (!tosa.shape<3>)
    %14 = "tosa.reshape"(%0, %13) : (tensor<2x3xf32>, !tosa.shape<3>) -> (tensor<1x2x3xf32>)
    %15 = "tosa.const_shape"() {values = dense<[1, 3, 1]> : tensor<3xindex>} : () -> (!tosa.shape<3>)
    %16 = "tosa.reshape"(%2, %15) : (tensor<3xf32>, !tosa.shape<3>) -> (tensor<1x3x1xf32>)
    %17 = "tosa.matmul"(%14, %16, %3, %3) : (tensor<1x2x3xf32>, tensor<1x3x1xf32>, tensor<1xf32>, tensor<1xf32>) -> (tensor<1x2x1xf32>)
    %18 = "tosa.const_shape"() {values = dense<[2]> : tensor<1xindex>} : () -> (!tosa.shape<1>)
    %19 = "tosa.reshape"(%17, %18) : (tensor<1x2x1xf32>, !tosa.shape<1>) -> (tensor<2xf32>)
    %20 = "tosa.add"(%1, %19) : (tensor<2xf32>, tensor<2xf32>) -> (tensor<2xf32>)
    %21 = "tosa.const"() {values = dense<2.0e+00> : tensor<1xf32>} : () -> (tensor<1xf32>)
    %22 = "tosa.const"() {values = dense<0> : tensor<1xi8>} : () -> (tensor<1xi8>)
    %23 = "tosa.mul"(%20, %21, %22) : (tensor<2xf32>, tensor<1xf32>, tensor<1xi8>) -> (tensor<2xf32>)
    return %20, %23 : tensor<2xf32>, tensor<2xf32>
  }
}

// torchlower description: {"target":"tosa","options":{"assertions":true,"narrow_f64":false},"functions":[{"name":"main","signature":{"arguments":[{"kind":"weight","name":"weight","dtype":"float32","shape":[2,3],"checkpoint_names":["weight"]},{"kind":"state","name":"total","dtype":"float32","shape":[2],"checkpoint_names":["total"]},{"kind":"input","name":"x","dtype":"float32","shape":[3]}],"results":[{"kind":"state","name":"total","dtype":"float32","shape":[2]},{"kind":"output","name":"output","dtype":"float32","shape":[2]}],"inputs":[["x","leaf"]],"positional":["x"],"outputs":"leaf","requirements":[]},"tensors":{"weight":"weight","total":"total"},"argument_types":[{"dtype":"float32","shape":[2,3]},{"dtype":"float32","shape":[2]},{"dtype":"float32","shape":[3]}],"result_types":[{"dtype":"float32","shape":[2]},{"dtype":"float32","shape":[2]}],"checks":"","failures":[]}],"values":{"file":"tosa.safetensors","checksum":"0fdc6c24"}}
// end of torchlower module
