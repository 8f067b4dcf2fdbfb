import subprocess
import sys

import pytest
import torch
from torch import nn

import torchlower
from tests.helpers import assert_matches, text_runner
from torchlower import fx
from torchlower.compiler_utils import TorchMlirCompilerError


def opaque_operator(name):
    @torch.library.custom_op(f"bad_input::{name}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    operator.register_fake(torch.empty_like)
    return operator


first, second = opaque_operator("first"), opaque_operator("second")


def helper(x):
    return second(x) * 2


class Unsupported(nn.Module):
    def forward(self, x):
        y = first(x).relu()
        return helper(y)


def test_one_error_lists_every_unsupported_operator_with_its_line():
    with pytest.raises(TorchMlirCompilerError) as caught:
        torchlower.lower(Unsupported(), torch.ones(2))
    found = [(p.location.operator, p.location.file, p.location.code) for p in caught.value.problems]
    assert found == [
        ("bad_input.first.default", __file__, "y = first(x).relu()"),
        ("bad_input.second.default", __file__, "return second(x) * 2"),
    ]
    assert all(f"{__file__}:{p.location.line}" in str(caught.value) for p in caught.value.problems)


def test_torch_compile_does_not_fall_back():
    with pytest.raises(Exception, match=r"(?s)bad_input\.first.*test_bad_input\.py"):
        torch.compile(Unsupported(), backend="torchlower")(torch.ones(2))


def test_a_branch_on_data_points_at_its_line():
    def function(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(torchlower.LoweringError, match=r"(?s)stage 'capture'.*return x if x\.sum"):
        torchlower.lower(function, torch.ones(2))


@pytest.fixture(scope="module")
def scaled_sum():
    return torchlower.compile(lambda x, y, scale: (x + y) * scale, (torch.ones(2, 3), torch.ones(2, 3), 2))


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X, torch.ones(2, 4), 2), {}, "dimension 1 of argument 'y' must be 3, but is 4"),
        ((X, torch.ones(6), 2), {}, r"argument 'y' must have shape \[2, 3\]"),
        ((X.double(), X, 2), {}, "argument 'x' must have dtype torch.float32"),
        ((X, [1.0], 2), {}, "argument 'y' must be a tensor"),
        ((X, X.to("meta"), 2), {}, "argument 'y'"),
        ((X, X, 3), {}, "argument 'scale' was fixed at 2"),
        ((X,), {"scale": 2}, "argument 'y' is missing"),
        ((X, X, 2, X), {}, "got 4 positional arguments"),
        ((X, X, 2), {"z": X}, "argument 'z'"),
        ((X, X, 2), {"x": X}, "argument 'x' is given twice"),
    ],
)
def test_a_wrong_call_names_the_argument(scaled_sum, args, kwargs, message):
    with pytest.raises(torchlower.ArgumentError, match=message):
        scaled_sum(*args, **kwargs)


def test_any_layout_just_works(scaled_sum):
    x, y = torch.randn(3, 2, requires_grad=True).t(), torch.randn(7)[1:].view(2, 3)
    assert_matches(scaled_sum(x, y=y, scale=2), (x + y) * 2)
    assert_matches(scaled_sum(y[:1].expand(2, 3), y, 2), (y[:1] + y) * 2)


def test_a_write_to_aliased_arguments_is_refused_and_loses_nothing():
    run, x = torchlower.compile(lambda a, b: a.add_(1) * b, (torch.ones(2), torch.ones(2))), torch.ones(2)
    with pytest.raises(torchlower.ArgumentError, match="share memory"):
        run(x, x)
    assert x.tolist() == [1, 1]


def test_a_function_name_stays_text():
    name = 'a "name" \\ é\n{0}'
    module = fx.export_and_import(nn.ReLU(), -X, output_type="StableHLO", func_name=name)
    assert_matches(text_runner(module, name)(-X), [torch.zeros(2, 3)])


def test_unknown_names_list_the_choices():
    with pytest.raises(torchlower.LoweringError, match="stablehlo"):
        torchlower.lower(nn.ReLU(), X, target="mhlo")
    with pytest.raises(ValueError, match=r"native, xla, iree, .*tosa"):
        torchlower.compile(nn.ReLU(), X, engine="tvm")


WITHOUT_ENGINES = """
import sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "iree", "torch_mlir", "transformers"]))
import torch, torchlower, torchlower.fx
for target in ("raw", "torch", "stablehlo", "linalg", "tosa"):
    assert "func.func @main" in str(torchlower.lower(torch.nn.Linear(2, 2), torch.ones(2), target=target))
for engine in ("xla", "iree"):
    try:
        torchlower.compile(torch.nn.ReLU(), torch.ones(2), engine=engine)
    except ImportError as error:
        print(error)
"""


def test_lowering_needs_no_engine_and_a_missing_one_names_its_extra():
    run = subprocess.run([sys.executable, "-c", WITHOUT_ENGINES], capture_output=True, text=True, check=True)
    assert 'pip install ".[xla]"' in run.stdout
    assert 'pip install ".[iree]"' in run.stdout
