// torchlower module, format 1
module {
  func.func @main(%arg0: !torch.vtensor<[2,3],f32> {torchlower.name = "weight"}, %arg1: !torch.vtensor<[2],f32> {torchlower.name = "total"}, %arg2: !torch.vtensor<[3],f32>) -> (!torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>) {
    %0 = torch.aten.mul.Tensor %arg0, %arg2 : !torch.vtensor<[2,3],f32>, !torch.vtensor<[3],f32> -> !torch.vtensor<[2,3],f32>
    %1 = torch.constant.int 1
    %2 = torch.prim.ListConstruct %1 : (!torch.int) -> !torch.list<int>
    %3 = torch.constant.bool false
    %4 = torch.constant.none
    %5 = torch.aten.sum.dim_IntList %0, %2, %3, %4 : !torch.vtensor<[2,3],f32>, !torch.list<int>, !torch.bool, !torch.none -> !torch.vtensor<[2],f32>
    %6 = torch.aten.add.Tensor %arg1, %5, %1 : !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>, !torch.int -> !torch.vtensor<[2],f32>
    %7 = torch.constant.int 2
    %8 = torch.aten.mul.Scalar %6, %7 : !torch.vtensor<[2],f32>, !torch.int -> !torch.vtensor<[2],f32>
    return %6, %8 : !torch.vtensor<[2],f32>, !torch.vtensor<[2],f32>
  }
}

// torchlower description: {"target":"torch","options":{"assertions":true,"narrow_f64":false},"functions":[{"name":"main","signature":{"arguments":[{"kind":"weight","name":"weight","dtype":"float32","shape":[2,3],"checkpoint_names":["weight"]},{"kind":"state","name":"total","dtype":"float32","shape":[2],"checkpoint_names":["total"]},{"kind":"input","name":"x","dtype":"float32","shape":[3]}],"results":[{"kind":"state","name":"total","dtype":"float32","shape":[2]},{"kind":"output","name":"output","dtype":"float32","shape":[2]}],"inputs":[["x","leaf"]],"positional":["x"],"outputs":"leaf","requirements":[]},"tensors":{"weight":"weight","total":"total"},"argument_types":[{"dtype":"float32","shape":[2,3]},{"dtype":"float32","shape":[2]},{"dtype":"float32","shape":[3]}],"result_types":[{"dtype":"float32","shape":[2]},{"dtype":"float32","shape":[2]}],"checks":"","failures":[]}],"values":{"file":"torch.safetensors","checksum":"0fdc6c24"}}
// end of torchlower module
