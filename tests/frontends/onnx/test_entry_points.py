"""An ONNX model in `lower`, `compile`, `build`, `check` and the commands."""

import re

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from torch.export import Dim

import torchlower
from tests.frontends.onnx.models import assert_agrees, classifier, expected, halving, model
from tests.helpers import assert_matches, slow
from torchlower.cli.main import main

IMAGES = [(torch.randn(batch, 3, 6, 6),) for batch in (1, 5)]


@pytest.fixture
def file(tmp_path):
    onnx.save(classifier(), path := tmp_path / "ré seau.onnx")
    return path


@pytest.mark.parametrize("target", ["stablehlo", "linalg", "tosa", "torch"])
def test_every_target_takes_it_with_no_examples(target):
    proto = classifier()
    module = torchlower.lower(proto, target=target)
    assert module.signature.symbols == ("batch",)
    compiled = module.compile("iree" if target == "tosa" else None)
    for args in IMAGES:
        assert_matches(compiled(*args), expected(proto, *args))


def test_inputs_go_by_position_or_by_name_and_may_be_arrays(file):
    compiled, ((x,), _) = torchlower.compile(file), IMAGES
    for result in (compiled(x), compiled(image=x), compiled(image=x.numpy())):
        assert_matches(result, expected(onnx.load(file), x))
    for call, message in [
        (lambda: compiled(picture=x), "no input named 'picture'"),
        (lambda: compiled(x.double()), "must have dtype"),
        (lambda: compiled(x[:, :2]), "must have shape|must be 3"),
    ]:
        with pytest.raises(torchlower.ArgumentError, match=message):
            call()


def test_arithmetic_on_shapes_leaves_no_tensors():
    text = str(torchlower.lower(classifier(), target="linalg", dynamic_shapes={"batch": 2}))
    assert not re.search(r"tensor<[\dx]*(i64|\?)", text)


def test_a_dimension_keeps_the_range_that_it_is_given():
    compiled = assert_agrees(classifier(), IMAGES[0], dynamic_shapes={"batch": Dim("batch", max=4)})
    with pytest.raises(torchlower.ArgumentError, match="batch must be from 0 to 4"):
        compiled(*IMAGES[1])


def test_an_input_that_holds_a_shape():
    proto = model("net (float[2, 6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")
    x = torch.randn(2, 6)
    assert_agrees(proto, (x, torch.tensor([3, 4])), (x, torch.tensor([-1, 1])))
    with pytest.raises(torchlower.LoweringError, match="depends on 'shape'; give an example"):
        torchlower.lower(proto)
    compiled = torchlower.lower(proto, (x, torch.tensor([3, 4]))).compile()
    assert_matches(compiled(x, torch.tensor([3, 4])), x.view(3, 4))
    with pytest.raises(torchlower.ArgumentError, match=r"was fixed at \[3, 4\]"):
        compiled(x, torch.tensor([4, 3]))


def test_a_dynamic_size_of_one_is_broadcast():
    proto = model("net (float[a, 3] x, float[b, 3] y) => (float[c, 3] z) { z = Add(x, y) }")
    compiled = assert_agrees(proto, (torch.randn(4, 3), torch.randn(4, 3)), (torch.randn(1, 3), torch.randn(4, 3)))
    with pytest.raises(torchlower.ArgumentError):
        compiled(torch.randn(2, 3), torch.randn(4, 3))


@pytest.mark.parametrize("engine", ["native", "xla", *slow("iree")])
def test_loops_branches_and_local_functions(engine):
    assert_agrees(halving(), (torch.tensor([40.0, 30, 35]),), (torch.tensor([0.5, -9]),), engine=engine)


def test_it_is_built(file, tmp_path):
    built = torchlower.load(torchlower.build(file, (), tmp_path / "net"))
    assert_matches(built(*IMAGES[1]), expected(onnx.load(file), *IMAGES[1]))


def test_check_compares_with_onnx_runtime_or_the_reference(file, monkeypatch):
    assert "Agrees with ONNX Runtime" in str(torchlower.check(file))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "Agrees with ONNX's reference" in str(torchlower.check(file, IMAGES[1][0].numpy(), engine="interpreter"))


def test_the_commands(file, tmp_path):
    def run(*words):
        result = CliRunner().invoke(main, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return result.output

    np.save(tmp_path / "x.npy", IMAGES[1][0])
    run("lower", file, "-d", "batch=5", "--weights", "external", "-o", tmp_path / "net.mlir")
    assert 'tensor<4x18xf32> {torchlower.name = "weight"}' in (tmp_path / "net.mlir").read_text()
    run("run", tmp_path / "net.mlir", tmp_path / "x.npy", "-o", tmp_path / "y.npy", "-n", 0)
    assert_matches(torch.tensor(np.load(tmp_path / "y.npy")), expected(onnx.load(file), *IMAGES[1]))
    assert "Agrees" in run("check", file, "-d", "batch=3..8")
    assert "the node that gives" in run("profile", file, "--explain")
    assert "softmax" in run("ops", file, "-t", "stablehlo").lower()
