"""Engines and targets from outside, by every route."""

import copy
import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.export import Dim
from torch.nn import functional

import torchlower
from tests.engines.plugins import interpreting, mlp, names_in, on_stablehlo
from tests.helpers import assert_matches, gradients, load_text
from torchlower import ArgumentError, LoweringError, extend
from torchlower.cli.main import main
from torchlower.engines.engine import get_engine
from torchlower.ir import DType, TensorType

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("register", [interpreting, on_stablehlo])
def test_an_engine_serves_every_route(register):
    register()
    model = mlp()
    reference = copy.deepcopy(model)
    assert_matches(torchlower.compile(model, X, engine="mine")(X), model(X))
    compiled = torch.compile(model, backend="torchlower", options={"engine": "mine"})
    assert_matches(gradients(compiled, model, (X,)), gradients(model, model, (X,)))
    assert torchlower.check(model, X, engine="mine")
    torchlower.train_step(model, torch.optim.SGD(model.parameters(), 0.1), lambda m, x: m(x).sum(), engine="mine")(X)
    reference(X).sum().backward()
    assert_matches(list(model.parameters()), [p - 0.1 * p.grad for p in reference.parameters()])


def test_a_module_runs_its_very_text():
    texts = on_stablehlo()
    module = torchlower.lower(mlp(), X, assertions=False)
    module.compile("mine")
    assert torchlower.check(nn.Tanh(), X, engine="mine", target="stablehlo")
    assert texts == [str(module), str(torchlower.lower(nn.Tanh(), X))]


def test_a_static_engine_is_given_each_size_and_warns_when_they_are_many():
    graphs = interpreting()
    fast = torchlower.compile(nn.Tanh(), X, engine="mine", dynamic_shapes=({0: Dim("n")},))
    with pytest.warns(UserWarning, match="compiled 8 times"):
        for size in (2, 2, *range(3, 10)):
            assert_matches(fast(torch.ones(size, 8)), torch.ones(size, 8).tanh())
    assert [graph.arguments[0].shape for graph in graphs] == [(size, 8) for size in range(2, 10)]


def test_weights_can_come_apart_from_the_text():
    texts, model = on_stablehlo(external_weights=True), nn.Linear(8, 100)
    assert_matches(torchlower.compile(model, X, engine="mine")(X), model(X))
    assert len(texts[0]) < 2000


def test_a_class_takes_options_and_runs_its_passes():
    def tanh_as_sin(node, operands):
        return extend.ops.sin(*operands) if node.op == "tanh" else None

    class Scaling(extend.Engine):
        name, targets, passes = "scaling", ("ir",), (extend.Pass.of_rules("tanh_as_sin", tanh_as_sin),)

        def __init__(self, factor=1):
            self.factor = factor

        def load(self, code):
            return lambda *arrays: [y * self.factor for y in extend.interpret(code.graph, arrays)]

    assert_matches(torchlower.compile(nn.Tanh(), X, engine="scaling", engine_options={"factor": 2})(X), 2 * X.sin())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rms, self.group = nn.LayerNorm(8), nn.RMSNorm(8), nn.GroupNorm(1, 2)

    def forward(self, x):
        x = self.group(self.rms(self.norm(x)))
        return functional.gelu(functional.scaled_dot_product_attention(x, x, x, is_causal=True)).softmax(-1)


FORWARD = ["layer_norm", "rms_norm", "attention", "gelu", "softmax"]
BACKWARD = ["layer_norm_backward", "attention_backward", "gelu_backward", "softmax_backward"]


@pytest.mark.parametrize("route", ["compile", "torch.compile", "train_step"])
def test_composites_arrive_whole_by_every_route(route):
    graphs, model, x = interpreting(composites=FORWARD + BACKWARD), Block(), torch.randn(1, 2, 4, 8)
    if route == "compile":
        assert_matches(torchlower.compile(model, x, engine="mine")(x), model(x))
    elif route == "torch.compile":
        compiled = torch.compile(model, backend="torchlower", options={"engine": "mine"})
        assert_matches(gradients(compiled, model, (x,)), gradients(model, model, (x,)), 1e-3)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torchlower.train_step(model, optimizer, lambda m, x: m(x).square().sum(), engine="mine")(x)
    found = {name for graph in graphs for name in names_in(graph)}
    assert found >= set(FORWARD if route == "compile" else FORWARD + BACKWARD)


def test_a_text_engine_sees_its_composites_and_no_others():
    texts = on_stablehlo(composites={"gelu"})
    assert torchlower.check(lambda x: functional.gelu(x).softmax(-1), X, engine="mine")
    assert texts[0].count("stablehlo.composite") == 1 and '"torchlower.gelu"' in texts[0]


def test_a_misspelt_composite_is_named():
    interpreting(composites={"layernorm"})
    with pytest.raises(LoweringError, match=r"no composite named 'layernorm'.*layer_norm"):
        torchlower.compile(nn.Tanh(), X, engine="mine")


@pytest.mark.parametrize("register", [interpreting, on_stablehlo])
@pytest.mark.parametrize("supports", [None, {"aten.embedding"}])
def test_an_id_out_of_range_raises_on_any_engine(register, supports):
    register(supports=supports)
    fast = torchlower.compile(nn.Embedding(5, 3), torch.tensor([0, 4]), engine="mine")
    with pytest.raises(ArgumentError, match="out of range for an embedding of 5 rows"):
        fast(torch.tensor([0, 5]))


@pytest.mark.parametrize(
    ("result", "message"),
    [(lambda x: x, "a list of 1 arrays"), (lambda x: [x.T], r"gave float32\[8, 4\]"), (lambda x: [x > 0], "gave bool")],
)
def test_results_of_the_wrong_type_are_refused(result, message):
    extend.engine("mine")(lambda text: result)
    with pytest.raises(RuntimeError, match=message):
        torchlower.compile(nn.Tanh(), X, engine="mine")(X)


def test_a_result_never_aliases_an_input():
    extend.engine("mine")(lambda text: lambda x: [x])
    assert torchlower.compile(lambda x: x.clone(), X, engine="mine")(X).data_ptr() != X.data_ptr()


def test_an_outside_target_prints_its_own_dialect(tmp_path):
    @extend.target("listing", composites={"gelu"})
    def write(functions):
        return " ".join(names_in(functions["main"]))

    @extend.engine("mine", target="listing")
    def load(text):
        steps = [getattr(np, name) for name in text.split()]
        return lambda x: [steps[1](steps[0](x))]

    assert str(torchlower.lower(lambda x: functional.gelu(x).exp(), X, target="listing")) == "gelu exp"
    torchlower.lower(lambda x: x.sin().exp(), X, target="listing").save(tmp_path / "saved.mlir")
    assert_matches(torchlower.compile(lambda x: x.sin().exp(), X, engine="mine")(X), X.sin().exp())
    assert torchlower.load(tmp_path / "saved.mlir").target == "listing"


def test_conform_finds_a_wrong_engine(tmp_path):
    extend.engine("mine", target="ir", supports={"aten.sin", "aten.cos"})(lambda graph: lambda x: [np.sin(x)])
    words = ["conform", "--engine", "mine", "--samples", "1", "--junit", tmp_path / "report.xml", "sin", "cos", "tan"]
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == 1, result.output
    assert "1 of 2 pass" in result.output and "WRONG [forward/float32/mine]" in result.output
    cases = ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    assert {case.get("name"): [each.tag for each in case] for case in cases} == {
        "sin": [],
        "cos": ["failure"],
        "tan": ["skipped"],
    }


def test_conform_runs_the_primitive_cases():
    interpreting(dynamic_shapes=True)
    result = CliRunner().invoke(main, ["conform", "--engine", "mine", "--mode", "primitives", "gathers*", "control*"])
    assert result.exit_code == 0 and "(100.0%)" in result.output, result.output


def test_the_example_installs_as_a_package_and_runs(request, tmp_path):
    root, site = request.config.rootpath, tmp_path / "site"
    source = shutil.copytree(root / "examples" / "back_end", tmp_path / "source")
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
    ]
    subprocess.run([*install, source], check=True, capture_output=True)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    run = subprocess.run(
        [sys.executable, "-m", "examples.partition"], cwd=root, env=environment, capture_output=True, text=True
    )
    assert "3 pieces" in run.stdout and "2. On eager PyTorch: aten.layer_norm" in run.stdout, run.stderr


@pytest.mark.parametrize("target", ["linalg", "tosa", "torch"])
def test_an_engine_may_take_any_dialect(target):
    @extend.engine("mine", target=target)
    def load(text):
        results = [TensorType((2, 3), DType.F32)]
        results = (
            results if target == "torch" else [TensorType((), DType.I32 if target == "tosa" else DType.I64), *results]
        )
        run = load_text(get_engine("iree"), text, "main", [], results)
        return lambda *arrays: [result.numpy() for result in run(list(map(torch.from_numpy, arrays)))]

    model, ids = nn.Embedding(5, 3), torch.tensor([0, 4])
    fast = torchlower.compile(model, ids, engine="mine")
    assert_matches(fast(ids), model(ids))
    with pytest.raises(ArgumentError, match="out of range"):
        fast(ids + 1)
