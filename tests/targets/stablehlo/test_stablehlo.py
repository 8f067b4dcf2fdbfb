"""The StableHLO target on XLA, against the interpreter."""

import re

import pytest
import torch

from tests.helpers import check_against_eager, load_text
from torchlower.diagnostics.conformance.primitive_cases import CASES, EMPTY_SIZES, SIZES, STATIC
from torchlower.engines.engine import get_engine
from torchlower.ir import DType, TensorType
from torchlower.ir.verifier import verify
from torchlower.options import CompileOptions
from torchlower.targets.target import get_target
from torchlower.tensors import to_array, to_tensor


def variants():
    for case in CASES:
        if "data_dependent" in str(case):  # their results are padded; test_dynamic_shapes.py has those
            continue
        is_quick = not re.search(r"_(u16|u32|u64|i16|f16|c128)$", str(case))
        yield pytest.param(case, False, id=f"{case}-static", marks=() if is_quick else pytest.mark.slow)
        if case.can_be_dynamic:
            is_quick = not re.search(r"_([uic]\d+|b?f16|f64|bool)$", str(case))
            yield pytest.param(case, True, id=f"{case}-dynamic", marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("case", "dynamic"), list(variants()))
def test_primitives(case, dynamic):
    graph = case.graph(dynamic)
    legal = get_target("stablehlo").legalize(graph, CompileOptions())
    verify(legal)
    text = str(get_target("stablehlo").write({"main": legal}, CompileOptions()))
    for symbols in SIZES[:2] + EMPTY_SIZES[:1] * case.empty_ok if dynamic else [STATIC]:
        inputs = case.inputs(symbols)
        types = [TensorType(array.shape, DType.of(array)) for array in inputs]
        run = load_text(get_engine("xla"), text, "main", types, [result.type for result in legal.results])
        case.check(graph, inputs, [to_array(result) for result in run([to_tensor(array) for array in inputs])])


def test_a_quotient_that_is_rounded_is_exact():
    def function(x):
        peak = x.amax(1, keepdim=True)
        return (x * 41 / 41).floor(), (x / 41).t().long(), torch.div(x, 41.0, rounding_mode="trunc"), x / peak == 1

    check_against_eager(function, (torch.arange(1.0, 2001.0).view(-1, 2),), tolerance=0)
