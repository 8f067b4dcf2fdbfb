"""`FxImporter` and its hooks, `torchscript.compile`, sparse arguments, and a module in MLIR's own bindings."""

import pytest
import torch
import torch_mlir.ir
from torch import nn

import torchlower
from tests.frontends.torch_dialect.peers import as_module, in_torch_mlir
from tests.helpers import assert_matches
from torchlower import fx, ir, torchscript
from torchlower.compiler_utils import TensorPlaceholder, lower_mlir_module, run_pipeline_with_repro_report
from torchlower.dialects import torch as torch_dialect
from torchlower.extras.fx_importer import FxImporter, FxImporterHooks
from torchlower.frontends.torch_dialect.parsing import bindings_of
from torchlower.passmanager import PassManager

X = torch.linspace(-2, 2, 12).view(3, 4)


def test_one_importer_collects_functions():
    importer, layer = FxImporter(), nn.Linear(4, 2)
    fx.export_and_import(layer, X, fx_importer=importer, func_name="project")
    importer.import_frozen_program(torch.export.export(nn.Tanh(), (X,)), func_name="squash")
    with pytest.raises(torchlower.LoweringError, match="already has a function 'squash'"):
        fx.export_and_import(layer, X, fx_importer=importer, func_name="squash")
    in_torch_mlir(importer.module)
    compiled = lower_mlir_module(False, "stablehlo", importer.module).compile()
    assert_matches([compiled.project(X), compiled.squash(X)], [layer(X), X.tanh()])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full((4,), 3.0))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total.add_(x.sum(0))
        return x * self.scale


def test_hooks_supply_weights_and_take_state():
    class Globals(FxImporterHooks):
        def resolve_input(self, gni, value, info):
            name = {"name": ir.StringAttr.get(info.input_spec.target)}
            return ir.Operation.create("mine.load", [info.ir_type], attributes=name).result

        def store_produced_value(self, gni, py_value, produced_ir_value, info):
            ir.Operation.create("mine.store", operands=[produced_ir_value])

    text = str(fx.export_and_import(Counting(), X, hooks=Globals(), experimental_support_mutation=True))
    assert "(%arg0: !torch.vtensor<[3,4],f32>) -> !torch.vtensor<[3,4],f32>" in text
    assert (text.count('"mine.load"'), text.count('"mine.store"'), text.count("literal")) == (2, 1, 0)


def test_a_hook_that_replaces_a_literal():
    class Ones(FxImporterHooks):
        def resolve_literal(self, gni, literal, info):
            value = ir.Attribute.parse("dense<1.0> : tensor<4xf32>")
            type = gni._cc.tensor_to_vtensor_type(literal)
            return ir.Operation.create("torch.vtensor.literal", [type], attributes={"value": value}).result

    module = fx.export_and_import(
        nn.RMSNorm(4).apply(lambda m: m.weight.data.fill_(7)), X, hooks=Ones(), output_type="stablehlo"
    )
    assert_matches(module.compile()(X), nn.RMSNorm(4)(X))


def test_torchscript_compile_with_placeholders_and_methods():
    class Two(nn.Module):
        def forward(self, x, y):
            return x @ y

        def signed(self, x):
            return x if x.sum() > 0 else -x

    examples = torchscript.ExampleArgs().add_method("signed", X)
    examples.add_method("forward", [TensorPlaceholder([-1, 4], torch.float32), TensorPlaceholder.like(X.T, [1])])
    assert "[?,4],f32>, %arg1: !torch.vtensor<[4,?],f32>" in str(torchscript.compile(Two(), examples))
    compiled = torchscript.compile(Two(), examples, "stablehlo").compile()
    assert_matches([compiled.forward(X[:2], X.T), compiled.signed(X - 1)], [X[:2] @ X.T, 1 - X])


def test_sparse_arguments_have_their_encodings():
    model, args = as_module(lambda a, x: a @ x), (torch.eye(3).to_sparse_csr(), X)
    assert "#sparse_tensor.encoding" in str(in_torch_mlir(fx.export_and_import(model, *args)))
    assert "sparse_tensor.convert" in str(in_torch_mlir(fx.export_and_import(model, *args, output_type="linalg")))
    with pytest.raises(torchlower.LoweringError, match="sparse tensor"):
        fx.export_and_import(model, *args, output_type="tosa")


@pytest.mark.parametrize("target, name", [("torch", "torch.aten.tanh"), ("stablehlo", "stablehlo.tanh")])
def test_operations_can_be_walked_and_changed(target, name):
    module, found = fx.export_and_import(nn.Tanh(), X, output_type=target), []

    def note(operation):
        found.append(operation)
        return bindings_of(module.context).WalkResult.ADVANCE

    module.operation.walk(note)
    (tanh,) = (each for each in found if each.name == name)
    tanh.result.replace_all_uses_with(tanh.operands[0])
    tanh.erase()
    assert module.body.operations[0].name.value == "main"
    run_pipeline_with_repro_report(module, "builtin.module(func.func(canonicalize,cse))", "")
    assert "tanh" not in str(module)
    assert_matches(module.compile()(X), X)


def test_a_module_in_the_callers_own_bindings():
    copy = torchlower.lower(nn.Tanh(), X, target="linalg").to_mlir(torch_mlir.ir.Context())
    assert isinstance(copy, torch_mlir.ir.Module) and "math.tanh" in str(copy)


def test_a_pass_manager_lowers_in_place():
    context = ir.Context()
    torch_dialect.register_dialect(context)
    module = fx.export_and_import(nn.Tanh(), X, fx_importer=FxImporter(context=context))
    PassManager.parse("builtin.module(torch-function-to-torch-backend-pipeline,convert-torch-to-tosa)").run(
        module.operation
    )
    assert_matches(module.compile()(X), X.tanh())
