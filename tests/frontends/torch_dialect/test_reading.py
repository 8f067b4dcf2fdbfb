"""Reading the Torch dialect: our own text, and torch-mlir's."""

import pytest
import torch
import torch_mlir.fx
from torch._dynamo.backends.common import aot_autograd
from torch.export import Dim

import torchlower
from tests.frontends.torch_dialect.peers import TO_STABLEHLO, as_module, read_back
from tests.frontends.torch_dialect.programs import CASES
from tests.helpers import assert_matches, slow, slow_except, tensors_in
from torchlower.compiler_utils import run_pipeline_with_repro_report

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec", "ignore:.*boxed arguments")
QUICK = ("views", "scalars", "indexing", "branches", "loop", "items")


@pytest.mark.parametrize("target", [*slow("raw"), "torch"])
@pytest.mark.parametrize("name", slow_except(CASES, *QUICK))
def test_our_own_text(name, target):
    case = CASES[name]
    written = torchlower.lower(case.function, case.inputs(6), target=target, dynamic_shapes=case.dynamic_shapes())
    inputs = case.inputs(3)
    assert_matches(read_back(written).compile()(*inputs), case.function(*inputs))


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.GELU(), nn.MaxPool2d(2))
        self.embedding, self.norm, self.head = nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 5)

    def forward(self, image, tokens):
        x = self.norm(self.features(image).mean((2, 3))[:, None] + self.embedding(tokens))
        x = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return self.head(x).flatten(0, 1).softmax(-1), x.argmax(-1)


def network_inputs(batch, length):
    return torch.randn(batch, 3, 9, 9), torch.randint(9, (batch, length))


@pytest.mark.parametrize(
    ("target", "dynamic", "expressions"),
    [("torch", False, False), ("raw", True, True), *slow(("raw", False, False), ("torch", True, False))],
)
def test_torch_mlirs_text(target, dynamic, expressions):
    model, batch = Network().eval(), Dim("batch", max=32)
    written = torch_mlir.fx.export_and_import(
        model,
        *network_inputs(2, 5),
        output_type=target,
        dynamic_shapes=({0: batch}, {0: batch, 1: Dim("length", max=16)}) if dynamic else None,
        import_symbolic_shape_expressions=expressions,
    )
    assert "dense_resource" in str(written)
    inputs = network_inputs(3, 7) if dynamic else network_inputs(2, 5)
    assert_matches(read_back(written).compile()(*inputs), model(*inputs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_mlirs_backward_graph_that_returns_none(dynamic):
    texts = []

    def compiler(graph, _):
        text = str(torch_mlir.fx.stateless_fx_import(graph))
        texts.append(text)

        def run(*inputs):
            expected = graph(*inputs)
            actual = read_back(text).compile()(*inputs)
            assert [type(each) for each in actual] == [type(each) for each in expected]
            assert_matches(actual, expected)
            return expected

        return run

    linear = torch.nn.Linear(32, 10)
    model = torch.compile(lambda x: linear(x.view(-1, 32)), backend=aot_autograd(fw_compiler=compiler), dynamic=dynamic)
    model(torch.randn(12, 8)).square().sum().backward()
    assert "-> (!torch.none" in texts[1] or "!torch.none) {" in texts[1]


def test_relations_between_sizes_are_found_and_then_required():
    model, a, b = as_module(lambda x, y, z: torch.cat([x, y]) + z), Dim("a"), Dim("b")
    sizes = (({0: a}, {0: b}, {0: Dim.AUTO}),)
    written = torch_mlir.fx.export_and_import(model, torch.ones(2), torch.ones(3), torch.ones(5), dynamic_shapes=sizes)
    run, inputs = read_back(written).compile(), (torch.randn(4), torch.randn(7), torch.randn(11))
    assert_matches(run(*inputs), model(*inputs))
    with pytest.raises(torchlower.ArgumentError, match="arg2"):
        run(torch.ones(4), torch.ones(7), torch.ones(12))


@pytest.mark.parametrize("count", [1, 3, 200])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex64, torch.float16, torch.int8])
def test_constants_are_read_exactly(dtype, count):
    constant = (torch.randn(count, dtype=torch.complex64 if dtype.is_complex else None) * 50).to(dtype)
    constant[-1] = -torch.inf if dtype.is_floating_point else 0
    written = torchlower.lower(lambda x: torch.cat([x, constant]), torch.ones(1, dtype=dtype), target="raw")
    (program,) = read_back(written, "torch-reduce-op-variants").programs.values()
    (node,) = program.graph.find_nodes(op="get_attr")
    torch.testing.assert_close(node.meta["attribute"], constant, rtol=0, atol=0)


def test_saved_module_is_lowered_further_and_called_as_before(tmp_path):
    model, inputs = Network().eval(), network_inputs(2, 5)
    torchlower.lower(model, inputs, target="raw", weights="external").save(tmp_path / "m.mlir")
    module = torchlower.load(tmp_path / "m.mlir")
    run_pipeline_with_repro_report(module, TO_STABLEHLO, "lowering")
    assert_matches(module.compile()(inputs[0], tokens=inputs[1]), tensors_in(model(*inputs)))


TENSOR, LONGER = "!torch.vtensor<[2],f32>", "!torch.vtensor<[3],f32>"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"%0 = torch.aten.relu %x {TENSOR}", r"(?s)expected ':'.*<test>:2"),
        (
            f'%0 = torch.operator "torch.my.op"(%x) : ({TENSOR}) -> {TENSOR}',
            r"(?s)my\.op: PyTorch has no such.*<test>:2",
        ),
        (
            f"%0 = torch.aten.relu %x : {TENSOR} -> {LONGER}\n%1 = torch.aten.relu %0 : {LONGER} -> {LONGER}",
            r"shape \[2\], but its type",
        ),
    ],
)
def test_bad_text_is_refused_at_its_line(line, message):
    with pytest.raises(torchlower.LoweringError, match=message):
        read_back(f"func.func @main(%x: {TENSOR}) -> {TENSOR} {{\n{line}\nreturn %x : {TENSOR}\n}}")
