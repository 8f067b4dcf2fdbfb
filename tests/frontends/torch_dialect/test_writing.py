"""The targets `raw` and `torch`, judged by torch-mlir's build and by IREE."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import torchlower
from tests.frontends.torch_dialect.peers import as_module, assert_meets_contract, in_torch_mlir, operators_in
from tests.frontends.torch_dialect.programs import CASES
from tests.helpers import assert_matches, slow, text_runner
from torchlower import fx
from torchlower.frontends.torch_dialect.vocabulary import registered_operators


@pytest.mark.parametrize("dynamic", [*slow(False), True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_program_verifies_and_runs(name, dynamic):
    case = CASES[name]
    exported = torch.export.export(
        as_module(case.function), case.inputs(6), dynamic_shapes=(case.dynamic_shapes(),) if dynamic else None
    )
    in_torch_mlir(torchlower.lower(exported, target="raw"))
    module = torchlower.lower(exported, target="torch")
    assert_meets_contract(module)
    run = module.compile(engine="iree")
    for inputs in map(case.inputs, (6, 3) if dynamic else (6,)):
        assert_matches(run(*inputs), case.function(*inputs))


@torch.library.custom_op("torch_dialect_test::twice", mutates_args=())
def twice(x: torch.Tensor, label: str) -> torch.Tensor:
    return 2 * x


twice.register_fake(lambda x, label: torch.empty_like(x))


@pytest.mark.parametrize("target", ["raw", "torch"])
def test_unregistered_operator_is_torch_operator(target):
    module = torchlower.lower(lambda x: twice(x.digamma(), 'a "b"\n'), torch.ones(3), target=target)
    assert re.findall(r'torch\.operator "(.*?)"', str(module)) == [
        "torch.aten.digamma",
        "torch.torch_dialect_test.twice",
    ]
    in_torch_mlir(module)


def test_quantization_stays_visible():
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    operators, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

    def rounded(x, scales):
        x = operators.dequantize_per_tensor(operators.quantize_per_tensor(x, 0.1, 3, *limits), 0.1, 3, *limits)
        channels = (scales, torch.zeros(2, dtype=torch.int64), 0, *limits)
        return operators.dequantize_per_channel(operators.quantize_per_channel(x, *channels), *channels)

    inputs = torch.randn(2, 5), torch.tensor([0.031, 0.27])
    module = torchlower.lower(rounded, inputs, target="torch")
    assert len(re.findall(r"= torch\.quantized_decomposed\.", str(module))) == 4
    in_torch_mlir(module)
    assert_matches(module.compile()(*inputs), rounded(*inputs))


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x.mul_(2)
        return {"y": self.linear(self.total), "nothing": None}


@pytest.mark.parametrize("weights", ["inline", "external"])
def test_state_and_written_inputs_follow_the_calling_convention(weights):
    ours, theirs = Counter(), Counter()
    theirs.load_state_dict(ours.state_dict())
    run = torchlower.lower(ours, torch.ones(3), target="torch", weights=weights).compile()
    for _ in range(2):
        x, y = torch.arange(3.0), torch.arange(3.0)
        assert_matches((run(x), x, ours.total), (theirs(y), y, theirs.total))


def test_module_does_not_follow_later_changes_to_the_model():
    model = torch.nn.Linear(3, 2)
    module = torchlower.lower(model, torch.ones(3), target="raw")
    before = str(module)
    torch.nn.init.zeros_(model.weight)
    assert str(module) == before


def test_assumption_about_sizes_is_checked_in_the_text():
    module = torchlower.lower(lambda x: x.view(-1, 4), torch.ones(4, 6), target="torch", dynamic_shapes=[{0: Dim.AUTO}])
    run = text_runner(module)
    assert run(torch.ones(2, 6))[0].shape == (3, 4)
    with pytest.raises(torchlower.ArgumentError, match="requires"):
        run(torch.ones(3, 6))


def test_size_that_depends_on_data_verifies():
    for target in ("raw", "torch"):
        module = torchlower.lower(lambda x: x[x > 0].reshape(-1, 1).expand(-1, 2), torch.ones(4), target=target)
        assert "-> !torch.vtensor<[?,2],f32>" in str(module)
        in_torch_mlir(module)


def test_symbolic_shape_expressions():
    model, n = as_module(lambda x, y: torch.cat([x, y]) * 2), Dim("n", min=3, max=50)
    inputs, sizes = (torch.ones(4, 2), torch.ones(8, 2)), (({0: n}, {0: 2 * n}),)
    assert "symbolic" not in str(fx.export_and_import(model, *inputs, dynamic_shapes=sizes))
    module = fx.export_and_import(
        model, *inputs, output_type="torch", dynamic_shapes=sizes, import_symbolic_shape_expressions=True
    )
    printed = str(in_torch_mlir(module))
    assert 'torch.symbolic_int "n" {min_val = 3, max_val = 50}' in printed
    assert re.findall(r"affine_map<\(\)\[s0\] -> \((.*), 2\)>", printed) == ["s0", "s0 * 2", "s0 * 3", "s0 * 3"]
    inputs = torch.randn(5, 2), torch.randn(10, 2)
    assert_matches(module.compile()(*inputs), model(*inputs))


def test_read_outside_a_view_is_refused_at_the_users_line():
    with pytest.raises(torchlower.LoweringError, match=r"(?s)as_strided.*outside its operand.*test_writing\.py"):
        torchlower.lower(lambda x: x[2:].as_strided((3,), (1,), 0), torch.ones(6), target="torch")


def test_writing_needs_no_extra(monkeypatch):
    for name in ("iree", "iree.compiler", "jax", "torch_mlir"):
        monkeypatch.setitem(sys.modules, name, None)
    module = torchlower.lower(torch.relu, torch.ones(2), target="torch")
    assert operators_in(module) == {"aten.relu"}
    with pytest.raises(ImportError, match="'iree' extra"):
        module.operation.verify()


@pytest.mark.slow
def test_list_of_operators_is_current():
    spec = importlib.util.spec_from_file_location(
        "update", Path(__file__).parents[3] / "scripts/update_torch_operators.py"
    )
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    assert set(script.registered()) == registered_operators()
