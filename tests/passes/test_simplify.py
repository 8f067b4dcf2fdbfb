import numpy as np
import pytest

from torchlower.diagnostics.conformance.primitive_cases import CASES, F32, SIZES, STATIC
from torchlower.errors import LoweringError
from torchlower.ir import TensorType, ops
from torchlower.ir.builder import trace
from torchlower.ir.interpreter import interpret
from torchlower.ir.verifier import verify
from torchlower.passes.inline import inline_composites
from torchlower.passes.simplify import simplify
from torchlower.passes.specialize import specialize

MATRIX = TensorType((3, 4), F32)


def primitives_after(function, *types):
    return [node.op for node in simplify(trace(function, types)).nodes]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_passes_keep_the_meaning(case):
    symbols = SIZES[0] if case.can_be_dynamic else STATIC
    graph, inputs = case.graph(case.can_be_dynamic), case.inputs(symbols)
    simpler = simplify(specialize(simplify(inline_composites(graph)), symbols))
    verify(simpler)
    case.check(graph, inputs, interpret(simpler, inputs))


def test_repeated_work_is_done_once():
    assert primitives_after(lambda x: ops.exp(x) + ops.exp(x), MATRIX) == ["exp", "add"]


def test_a_transpose_goes_into_the_product():
    assert primitives_after(lambda x: x @ ops.transpose(x, [1, 0]), MATRIX) == ["dot_general"]


def test_only_the_zero_that_keeps_signs_is_dropped():
    assert primitives_after(lambda x: (x + -0.0) * 1, MATRIX) == []
    assert "add" in primitives_after(lambda x: x + 0.0, MATRIX)


def test_a_large_weight_is_not_copied_by_folding():
    weight = np.ones((100, 100), np.float32)
    ops_left = primitives_after(lambda: [ops.constant(weight), ops.transpose(ops.constant(weight), [1, 0])])
    assert ops_left == ["constant", "transpose"]


def test_the_verifier_finds_a_wrong_type():
    graph = trace(ops.exp, [MATRIX])
    graph.results[0].type = TensorType((4, 3), F32)
    with pytest.raises(LoweringError, match="wrong result types"):
        verify(graph)
